"""How much memory a model takes. The config alone tells, so a model that cannot fit costs no download."""

import math

import torch

from streamscope.llama.config import Config
from streamscope.llama.kv_cache import cache_bytes
from streamscope.llama.quantization import quantized_bytes
from streamscope.llama.weights import bits_of, expected_tensors
from streamscope.runtime.device import Device


def weight_bytes(config: Config, dtype: torch.dtype, quantization: str = "auto") -> dict[str, int]:
    """For each tensor. Only matrices are quantized."""
    return {
        name: quantized_bytes(shape, bits_of(name, quantization))
        if quantization != "auto" and len(shape) == 2
        else math.prod(shape) * dtype.itemsize
        for name, shape in expected_tensors(config).items()
    }


def require_room(
    config: Config, device: Device, dtype: torch.dtype, n_ctx: int = 0, quantization: str = "auto"
) -> None:
    """For the weights, and beside them a KV cache of `n_ctx` tokens."""
    weights = sum(weight_bytes(config, dtype, quantization).values())
    form = str(dtype).removeprefix("torch.") if quantization == "auto" else quantization
    what = f"too little memory: the weights in {form}"
    smaller = {"float32": ", or a 16-bit dtype", "int8": ", or --weights int4", "int4": ""}
    remedy = f"Use a smaller model{smaller.get(form, ', or --weights int8')}."
    device.require_memory(weights, what, remedy)
    device.require_memory(
        weights + cache_bytes(config, n_ctx, dtype),
        f"{what} and a KV cache for {n_ctx} tokens",
        "Use a smaller --context.",
    )
