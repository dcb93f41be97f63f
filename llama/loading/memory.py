"""How much memory a model takes. The config alone tells, so a model that cannot fit costs no download."""

import math

import torch

from streamscope.llama.config import Config
from streamscope.llama.kv_cache import cache_bytes
from streamscope.llama.weights import expected_tensors
from streamscope.runtime.device import Device


def require_room(config: Config, device: Device, dtype: torch.dtype, n_ctx: int = 0) -> None:
    """For the weights, and beside them a KV cache of `n_ctx` tokens."""
    weights = sum(map(math.prod, expected_tensors(config).values())) * dtype.itemsize
    what = f"too little memory: the weights in {str(dtype).removeprefix('torch.')}"
    remedy = "Use a smaller model, or a 16-bit dtype." if dtype.itemsize > 2 else "Use a smaller model."
    device.require_memory(weights, what, remedy)
    device.require_memory(
        weights + cache_bytes(config, n_ctx, dtype),
        f"{what} and a KV cache for {n_ctx} tokens",
        "Use a smaller --context.",
    )
