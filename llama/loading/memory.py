"""How much memory a model takes. The config alone tells, so a model that cannot fit costs no download."""

import math
from collections import Counter

import torch

from streamscope.llama.config import Config
from streamscope.llama.kv_cache import cache_bytes
from streamscope.llama.quantization import quantized_bytes
from streamscope.llama.weights import as_spread_over, bits_of, expected_tensors, home_of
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
    if (n_gpus := len(device.members)) > config.n_layers:
        raise ValueError(
            f"{n_gpus} GPUs are too many: the model has only {config.n_layers} layers to share out"
        )
    weights, caches = Counter[Device](), Counter[Device]()
    for name, n_bytes in weight_bytes(as_spread_over(config, device), dtype, quantization).items():
        weights[home_of(name, config, device)] += n_bytes
    layer_cache = cache_bytes(config, n_ctx, dtype) // config.n_layers
    for layer in range(config.n_layers):
        caches[device.of_layer(layer, config.n_layers)] += layer_cache
    form = str(dtype).removeprefix("torch.") if quantization == "auto" else quantization
    what = f"too little memory: the weights in {form}"
    smaller = {"float32": ", or a 16-bit dtype", "int8": ", or --weights int4", "int4": ""}
    remedy = f"Use a smaller model{smaller.get(form, ', or --weights int8')}."
    for member in device.members:
        member.require_memory(weights[member], what, remedy)
        with_cache = f"{what} and a KV cache for {n_ctx} tokens"
        member.require_memory(weights[member] + caches[member], with_cache, "Use a smaller --context.")
