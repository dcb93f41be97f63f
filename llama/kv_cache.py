"""What attention knows about earlier tokens: their keys and values, and the angles of their positions."""

import math
from collections import Counter

import torch

from streamscope.kernels.kv_cache import LayerCache
from streamscope.llama.batch import Inputs
from streamscope.llama.config import Config, RopeConfig
from streamscope.llama.model import Model

WARM_UP_TOKENS = 2  # a batch of this size compiles the same kernels as any prompt


class KVCache:
    """The keys and values of every token so far, in every layer, so that a new token need not redo them."""

    def __init__(self, model: Model, n_ctx: int, n_seq: int) -> None:
        c = model.config
        self.spare_cell = n_seq * n_ctx  # the warm-up writes from here on, where no sequence is
        shape = (c.n_kv_heads, self.spare_cell + WARM_UP_TOKENS, c.head_dim)
        devices = [model.device.of_layer(layer, c.n_layers) for layer in range(c.n_layers)]
        for device, n_layers in Counter(devices).items():
            n_bytes = cache_bytes(c, shape[1], model.dtype) // c.n_layers * n_layers
            device.require_memory(n_bytes, f"a KV cache for {n_seq * n_ctx} tokens", "Use a smaller context.")
        self._keys = [device.empty(shape, model.dtype) for device in devices]
        self._values = [device.empty(shape, model.dtype) for device in devices]
        # RoPE's angles depend on no input, so they are computed once, for every position in the cache.
        cos, sin = rope_tables(c.rope, c.head_dim, n_ctx)
        tables = {device: (device.upload(cos), device.upload(sin)) for device in model.device.members}
        self.angles = [tables[device] for device in devices]  # by layer

    def of_layer(self, layer: int, inputs: Inputs) -> LayerCache:
        return LayerCache(self._keys[layer], self._values[layer], inputs.first_cell, inputs.position)


def cache_bytes(config: Config, n_tokens: int, dtype: torch.dtype) -> int:
    """A key and a value for each token, in each layer."""
    return 2 * n_tokens * config.n_layers * config.n_kv_heads * config.head_dim * dtype.itemsize


def frequencies(rope: RopeConfig, head_dim: int) -> torch.Tensor:
    """Radians per position, for each pair of a head's elements: fast for the first, slow for the last."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    unscaled: torch.Tensor = 1.0 / rope.theta**exponents
    if rope.kind != "llama3":
        return unscaled / rope.factor
    # Llama 3.1 stretches only the pairs that turned few times in the original context, and blends between.
    turns = rope.original_context * unscaled / (2 * math.pi)
    kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    return torch.lerp(unscaled / rope.factor, unscaled, kept)


def rope_tables(rope: RopeConfig, head_dim: int, n_positions: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Cosines and sines, each [n_positions, head_dim / 2]."""
    angles = torch.outer(torch.arange(n_positions, dtype=torch.float32), frequencies(rope, head_dim))
    return angles.cos(), angles.sin()
