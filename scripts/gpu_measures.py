"""What a step of gpu_check.py is given and finds, and the steps that are the same on any device."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch
from timing import answer, chat_for, quick_model, speeds_in_turns
from tracing_cost import tracing_cost

from streamscope.analysis.files import read_recording
from streamscope.benchmarks.engines import seconds
from streamscope.cli.checkup import examine, software
from streamscope.cli.main import main
from streamscope.cli.survey import bind_every_kernel, config_of, survey
from streamscope.common.defaults import DEFAULT_PROMPT
from streamscope.common.switches import SWITCHES, Switches, flag, flags
from streamscope.common.units import counted, duration, size
from streamscope.kernels.bandwidth import read_bandwidth
from streamscope.llama.batch import HEADER_SIZE, Inputs
from streamscope.llama.config import Config
from streamscope.llama.loading.memory import weight_bytes
from streamscope.llama.sampling import DeviceSampler, Sampler
from streamscope.llama.weights import EMBEDDING
from streamscope.runtime.cuda.compiled import compile_for
from streamscope.runtime.cuda.device import CudaDevice
from streamscope.runtime.device import Device
from streamscope.runtime.devices import open_device
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.recording import Recording

# Each named value of each switch, and a number for the others. All are compared with the first.
FLAGS = [""] + [
    flag(name, value)
    for name, switch in SWITCHES.items()
    for value in (switch.offered[1:] if switch.type is str else switch.offered[1:2])
]
FLAGS += ["--stages 2 --ubatch 4", "--launch-cost 150"]
_MAY_CHANGE_THE_TOKENS = ("never", "--fuse", "--ubatch", "--weights", "--draft")  # stale reads, or rounding
_N_RECORDED = 12
_N_SAMPLES = 16
_SAMPLERS = {
    "the likeliest": Sampler(),
    "a temperature": Sampler(0.8),
    "and top-k 40": Sampler(0.8, top_k=40),
    "and top-p 0.9": Sampler(0.8, top_p=0.9),
}
_TIMED_SWITCHES = [
    Switches(launch="eager"),
    Switches(launch="graph"),
    Switches(launch="graph", fuse=True, sample="ahead"),
]
_N_TIMED_AND_ROUNDS = {"cuda": (256, 5), "cpu": (8, 2)}
LEAST_SPEED_KEPT = 0.9  # by a traced run on a GPU
_ENOUGH_S = 4  # or a large model on a slow card would use up its step's time


class Finding(NamedTuple):
    text: str
    holds: bool | None = None  # None for a figure, which can neither pass nor fail


@dataclass
class Setting:
    device: str
    recordings: Path
    models: list[str]  # all are timed; everything else uses the first
    tokens: dict[str, list[int]] = field(default_factory=dict)  # what each run of the switches generated

    def open(self) -> Device:
        return open_device(self.device)

    def config(self, name: str | None = None) -> Config:
        return config_of(name or self.models[0], lambda *_: None)


def machine(setting: Setting) -> Iterator[Finding]:
    yield Finding(software())
    finding = examine(setting.device)
    yield Finding(f"{setting.device}: {'; '.join(finding.notes)}", finding.works)


def kernels(setting: Setting) -> Iterator[Finding]:
    """Whether the GPU really gets the code that `streamscope kernels` shows, and the tests inspect."""
    device, config, recording = setting.open(), replace(setting.config(), n_layers=1), Recording()
    with Recorder(recording.extend) as recorder:
        device.trace(recorder)
        bind_every_kernel(quick_model(config, device))
    yield Finding(f"{len(recording.code)} variants were compiled and loaded")
    if not isinstance(device, CudaDevice):
        return
    foreseen = [compile_for(device.capability, each.launch) for each in survey(config, device.capability)]
    is_alike = {each.variant for each in foreseen} == set(recording.code)
    yield Finding("they are the ones that are compiled without a GPU", is_alike)
    yield Finding(f"{sum(each.resources().spills > 0 for each in foreseen)} of them spill")


def switch(setting: Setting, options: str) -> Iterator[Finding]:
    """Through the command itself, and into the archive."""
    path = setting.recordings / f"{'-'.join(re.findall(r'[a-z0-9.]+', options)) or 'default'}.jsonl"
    command = ["generate", DEFAULT_PROMPT, "--model", setting.models[0], "--random-weights", "--json"]
    command += ["--device", setting.device, "--max-tokens", str(_N_RECORDED), "--trace", str(path)]
    if options.startswith("--draft-"):  # the model is its own draft
        command += ["--draft", setting.models[0]]
    with redirect_stdout(io.StringIO()) as printed:
        exit_code = main([*command, *options.split()])
    if exit_code:
        yield Finding(f"{options}: the command failed", False)
        return
    result, recording = json.loads(printed.getvalue()), read_recording(path)
    setting.tokens[options] = result["tokens"]
    is_alike = result["tokens"] == setting.tokens.get("")
    all_are_timed = all(len(track.ends) == len(track.ops) > 0 for track in recording.tracks)
    yield Finding(
        f"{options or 'default':29}{result['decode_tok_s']:7.1f} tokens/s, "
        f"{'the same' if is_alike else 'other'} tokens, {'all' if all_are_timed else 'NOT all'} timed, "
        f"clock within {duration(recording.clock_error)}",
        all_are_timed and (is_alike or any(word in options for word in _MAY_CHANGE_THE_TOKENS)),
    )


def tracing(setting: Setting) -> Iterator[Finding]:
    model = quick_model(setting.config(), setting.open())
    for launch, timing in [("eager", "kernel"), ("graph", "kernel"), ("graph", "layer")]:
        with mock.patch.dict(os.environ, STREAMSCOPE_GRAPH_TIMING=timing):
            model = replace(model, device=setting.open())
        note = model.device.timing_note or "times are exact"
        cost = tracing_cost(
            model, Switches(launch=launch), *_N_TIMED_AND_ROUNDS[model.device.kind], _ENOUGH_S
        )
        is_judged = model.device.kind == "cuda" and (launch, timing) == ("graph", "kernel")  # the default
        yield Finding(f"{launch}: {cost} ({note})", cost.kept >= LEAST_SPEED_KEPT if is_judged else None)


def sampling(setting: Setting, name: str) -> Iterator[Finding]:
    """Each sampler's kernels alone, many times over in one graph."""
    device = setting.open()
    model = quick_model(replace(setting.config(name), n_layers=1), device)
    logits = device.upload(3 * torch.randn(1, model.config.vocab_size))
    inputs = Inputs.unpack(device.upload(torch.zeros(HEADER_SIZE + 2, dtype=torch.int32)), 1, 1)
    stream = device.stream()
    for title, sampler in _SAMPLERS.items():
        kernels = device.bind_all(list(DeviceSampler(model, sampler, "async").launches(logits, inputs)))
        device.warm_up(kernels)
        replay = partial(stream.replay, device.capture(kernels * _N_SAMPLES))
        each = min(seconds(replay, stream.synchronize) for _ in range(3)) / _N_SAMPLES
        yield Finding(
            f"{logits.numel():,} logits, {title}: {duration(each * 1e9)} in {counted(len(kernels), 'kernel')}"
        )


def speed(setting: Setting, name: str) -> Iterator[Finding]:
    """One model's tokens/s against the memory's bandwidth, with no peers."""
    yield Finding(f"{name}:")
    config, device = setting.config(name), setting.open()
    weights = weight_bytes(config, torch.bfloat16)
    if (needed := sum(weights.values()) * 5 // 4) > device.free_memory():
        yield Finding(f"  left out, since it needs {size(needed)} and there is less free")
        return
    if not (bandwidth := read_bandwidth(device)):
        raise RuntimeError("there is too little free memory to measure its bandwidth")
    per_token = sum(weights.values()) - (0 if config.tied_embeddings else weights[EMBEDDING])
    yield Finding(f"  a token reads {size(per_token)}, and memory gives {bandwidth:.0f} GB/s")
    model = quick_model(config, device)
    n_tokens, n_rounds = _N_TIMED_AND_ROUNDS[device.kind]
    for switches in _TIMED_SWITCHES:
        rounds = speeds_in_turns([chat_for(model, switches, n_tokens)], n_rounds, _ENOUGH_S)
        rate = median(each for (each,) in rounds)
        gb_s, title = rate * per_token / 1e9, flags(vars(switches))
        yield Finding(f"  {title:38}{rate:8.1f} tokens/s, {gb_s:.0f} GB/s, {gb_s / bandwidth:.0%} of it")
    chat = chat_for(model, Switches(), n_tokens=1, n_ctx=512)
    rate = max(answer(chat, "1 " * 512).prefill_tok_s for _ in range(2))
    yield Finding(f"  {'a prompt of 512':38}{rate:8.1f} tokens/s")
