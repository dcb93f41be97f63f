"""The steps of gpu_check.py that are the same on any device."""

import io
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from statistics import median
from typing import Any
from unittest import mock

from gpu_setting import Finding, Setting, quick_model

from streamscope.cli.checkup import examine, software
from streamscope.cli.main import main
from streamscope.cli.survey import every_context, survey
from streamscope.common.defaults import DEFAULT_PROMPT
from streamscope.common.switches import Switches
from streamscope.common.units import duration, size
from streamscope.llama.ceiling import read_bandwidth
from streamscope.llama.chat import Chat
from streamscope.llama.generation import Generation
from streamscope.llama.generation_context import GenerationContext
from streamscope.llama.model import Model
from streamscope.llama.sampling import Sampler
from streamscope.llama.text.tokenizer import IdsAsText
from streamscope.llama.weights import EMBEDDING, expected_tensors
from streamscope.runtime.cuda.device import CudaDevice
from streamscope.runtime.cuda.dry_run import compile_for
from streamscope.runtime.device import Device
from streamscope.tracing import wire
from streamscope.tracing.file import read_recording
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.recording import Recording

# Each value of each switch. The first is what the others are compared with.
SWITCHES = [
    "",
    "--launch eager",
    "--launch graph --copy-stream",
    "--sync every-op",
    "--sync never",
    "--copy pageable",
    "--copy blocking",
    "--sample device",
    "--sample ahead",
    "--fuse",
    "--stages 2",
    "--stages 2 --ubatch 4",
    "--host-work 0.5",
    "--launch-cost 150",
]
_MAY_CHANGE_THE_TOKENS = ("never", "--fuse", "--ubatch")  # stale reads, or sums in another order
_N_RECORDED = 12
_N_TIMED_AND_ROUNDS = {"cuda": (64, 5), "cpu": (8, 2)}
_ENOUGH_S = 4  # or a large model on a slow card would use up its step's time


def machine(setting: Setting) -> Iterator[Finding]:
    yield Finding(software())
    finding = examine(setting.device)
    yield Finding(f"{setting.device}: {'; '.join(finding.notes)}", finding.works)


def kernels(setting: Setting) -> Iterator[Finding]:
    """Whether the GPU really gets the code that `streamscope kernels` shows, and the tests inspect."""
    device, config, recording = setting.open(), replace(setting.config(), n_layers=1), Recording()
    with Recorder(recording.extend) as recorder:
        device.trace(recorder)
        list(every_context(quick_model(config, device)))
    yield Finding(f"{len(recording.code)} variants were compiled and loaded")
    if not isinstance(device, CudaDevice):
        return
    foreseen = [compile_for(device.capability, each.launch) for each in survey(config, device.capability)]
    is_alike = {each.variant for each in foreseen} == set(recording.code)
    yield Finding("they are the ones that are compiled without a GPU", is_alike)
    yield Finding(f"{sum(each.resources().spills > 0 for each in foreseen)} of them spill")


def switch(setting: Setting, flags: str) -> Iterator[Finding]:
    """Through the command itself, and into the archive."""
    path = setting.recordings / f"{'-'.join(re.findall(r'[a-z0-9.]+', flags)) or 'default'}.jsonl"
    command = ["generate", DEFAULT_PROMPT, "--model", setting.models[0], "--random-weights", "--json"]
    command += ["--device", setting.device, "--max-tokens", str(_N_RECORDED), "--trace", str(path)]
    with redirect_stdout(io.StringIO()) as printed:
        exit_code = main([*command, *flags.split()])
    if exit_code:
        yield Finding(f"{flags}: the command failed", False)
        return
    result, recording = json.loads(printed.getvalue()), read_recording(path)
    setting.tokens[flags] = result["tokens"]
    is_alike = result["tokens"] == setting.tokens.get("")
    all_are_timed = all(len(track.ends) == len(track.ops) > 0 for track in recording.tracks)
    yield Finding(
        f"{flags or 'default':29}{result['decode_tok_s']:7.1f} tokens/s, "
        f"{'the same' if is_alike else 'other'} tokens, {'all' if all_are_timed else 'NOT all'} timed, "
        f"clock within {duration(recording.clock_error)}",
        all_are_timed and (is_alike or any(word in flags for word in _MAY_CHANGE_THE_TOKENS)),
    )


def _chat(model: Model, switches: Switches, n_ctx: int = 128) -> Chat:
    ctx = GenerationContext(model, n_ctx, switches, Sampler())
    return Chat(
        ctx, IdsAsText(model.config.vocab_size), frozenset(), _N_TIMED_AND_ROUNDS[model.device.kind][0]
    )


def _answer(chat: Chat, prompt: str = "1 2 3") -> Generation:
    list(answer := chat.ask(prompt, afresh=True))
    return answer


def _median_speeds(*chats: Chat) -> list[float]:
    """In turns, so that all meet the same clock speeds; and without the first round, which warms up."""
    n_rounds = _N_TIMED_AND_ROUNDS[chats[0].ctx.device.kind][1]
    rounds: list[list[float]] = []
    give_up = time.monotonic() + _ENOUGH_S
    while len(rounds) < 2 or (len(rounds) <= n_rounds and time.monotonic() < give_up):
        rounds.append([_answer(chat).decode_tok_s or 0 for chat in chats])
    return [median(speeds) for speeds in zip(*rounds[1:], strict=True)]


def tracing_cost(setting: Setting) -> Iterator[Finding]:
    model = quick_model(setting.config(), setting.open())
    for launch, timing in [("eager", "kernel"), ("graph", "kernel"), ("graph", "layer")]:
        with (
            mock.patch.dict(os.environ, STREAMSCOPE_GRAPH_TIMING=timing),
            tempfile.TemporaryFile() as file,
            Recorder(lambda records: file.writelines([wire.encode(records)])) as recorder,
        ):
            (device := setting.open()).trace(recorder)
            chats = [_chat(each, Switches(launch=launch)) for each in (model, replace(model, device=device))]
            plain, traced = _median_speeds(*chats)
        yield Finding(
            f"{launch}: {plain:.1f} tokens/s, and {traced:.1f} traced, which costs {1 - traced / plain:.1%} "
            f"({device.timing_note or 'times are exact'})"
        )


def speed(setting: Setting, name: str) -> Iterator[Finding]:
    device, config = setting.open(), setting.config(name)
    weights = {key: 2 * math.prod(shape) for key, shape in expected_tensors(config).items()}  # 16-bit
    if (needed := sum(weights.values()) * 5 // 4) > device.free_memory():
        yield Finding(f"{name}: left out, since it needs {size(needed)} and there is less free")
        return
    bandwidth = _bandwidth(device)
    per_token = sum(weights.values()) - (0 if config.tied_embeddings else weights[EMBEDDING])
    yield Finding(f"{name}: a token reads {size(per_token)}, and memory gives {bandwidth:.0f} GB/s")
    model = quick_model(config, device)
    for title, switches in [
        ("eager", Switches(launch="eager")),
        ("graph", Switches(launch="graph")),
        ("graph, fused, ahead", Switches(launch="graph", fuse=True, sample="ahead")),
    ]:
        (rate,) = _median_speeds(_chat(model, switches))
        achieved = rate * per_token / 1e9
        yield Finding(
            f"  {title:20}{rate:8.1f} tokens/s, {achieved:.0f} GB/s, {achieved / bandwidth:.0%} of it"
        )
    chat = replace(_chat(model, Switches(), n_ctx=512), max_tokens=1)
    rate = max(_answer(chat, "1 " * 512).prefill_tok_s for _ in range(2))
    yield Finding(f"  {'a prompt of 512':20}{rate:8.1f} tokens/s")


def _bandwidth(device: Device[Any]) -> float:
    if not (bandwidth := read_bandwidth(device)):
        raise RuntimeError("there is too little free memory to measure its bandwidth")
    return bandwidth
