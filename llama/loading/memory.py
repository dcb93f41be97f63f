"""How much memory a model takes. The config alone tells, so a model that cannot fit costs no download."""

import math
from typing import Any

import torch

from streamscope.llama.loading.config import Config
from streamscope.llama.weights import expected_tensors
from streamscope.runtime.device import Device


def cache_bytes(config: Config, n_tokens: int, dtype: torch.dtype) -> int:
    """A key and a value for each token, in each layer."""
    return 2 * n_tokens * config.n_layers * config.n_kv_heads * config.head_dim * dtype.itemsize


def require_room(config: Config, device: Device[Any], dtype: torch.dtype, n_ctx: int = 0) -> None:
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
