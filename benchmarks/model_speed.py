"""One model's tokens/s against the memory's bandwidth, with no peers: a step of `make gpu-check`."""

import math
from collections.abc import Iterator
from statistics import median

import torch

from streamscope.benchmarks.timing import answer, chat_for, speeds_in_turns
from streamscope.common.switches import Switches, flags
from streamscope.common.units import size
from streamscope.kernels.bandwidth import read_bandwidth
from streamscope.llama.config import Config
from streamscope.llama.loading.loader import model_from
from streamscope.llama.model import Model
from streamscope.llama.weights import EMBEDDING, expected_tensors, random_tensors
from streamscope.runtime.device import Device
from streamscope.runtime.operations import Shape

_TRIED = [
    Switches(launch="eager"),
    Switches(launch="graph"),
    Switches(launch="graph", fuse=True, sample="ahead"),
]


def quick_model(config: Config, device: Device) -> Model:
    """Random weights. Each layer has its own copy of the same ones: 8 billion draws would take a minute."""
    dtype, draw = device.choose_dtype(None, torch.bfloat16), random_tensors()
    drawn: dict[Shape, torch.Tensor] = {}

    def tensor(name: str, shape: Shape) -> torch.Tensor:
        if shape not in drawn:
            drawn[shape] = draw(name, shape).to(dtype)
        return drawn[shape]

    return model_from(config, tensor, device, dtype)


def model_speed(
    config: Config, device: Device, n_tokens: int, n_rounds: int, limit_s: float
) -> Iterator[str]:
    weights = {key: 2 * math.prod(shape) for key, shape in expected_tensors(config).items()}  # 16-bit
    if (needed := sum(weights.values()) * 5 // 4) > device.free_memory():
        yield f"left out, since it needs {size(needed)} and there is less free"
        return
    if not (bandwidth := read_bandwidth(device)):
        raise RuntimeError("there is too little free memory to measure its bandwidth")
    per_token = sum(weights.values()) - (0 if config.tied_embeddings else weights[EMBEDDING])
    yield f"a token reads {size(per_token)}, and memory gives {bandwidth:.0f} GB/s"
    model = quick_model(config, device)
    for switches in _TRIED:
        rate = median(
            speed for (speed,) in speeds_in_turns([chat_for(model, switches, n_tokens)], n_rounds, limit_s)
        )
        gb_s, title = rate * per_token / 1e9, flags(vars(switches))
        yield f"{title:38}{rate:8.1f} tokens/s, {gb_s:.0f} GB/s, {gb_s / bandwidth:.0%} of it"
    chat = chat_for(model, Switches(), n_tokens=1, n_ctx=512)
    rate = max(answer(chat, "1 " * 512).prefill_tok_s for _ in range(2))
    yield f"{'a prompt of 512':38}{rate:8.1f} tokens/s"
