"""What attention knows about earlier tokens: their keys and values, and the angles of their positions."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from streamscope.kernels.decode_attention import Partials, merge_attention, split_attention
from streamscope.kernels.flash_attention import flash_attention
from streamscope.kernels.fused import NormProduct, fused_rope
from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.rope import rope
from streamscope.kernels.tiles import Tiles
from streamscope.llama.batch import Inputs
from streamscope.llama.config import Config, RopeConfig
from streamscope.llama.model import Model
from streamscope.runtime.launch import Label, Launch

WARM_UP_TOKENS = 2  # a batch of this size compiles the same kernels as any prompt


class Cache(Protocol):
    """The KV cache as one pass sees it. It alone knows the tokens' positions, and where their keys are."""

    def store(self, label: Label, q: Tensor, qkv: Tensor, layer: int, head_norm: Tensor | None) -> Launch:
        """Rotate the queries of qkv into q, and store its rotated keys and its values."""

    def fused_store(
        self, label: Label, q: Tensor, qkv: NormProduct, layer: int, tiles: Tiles
    ) -> Launch | None:
        """The same, in the kernel that computes qkv. None if this cache has no such kernel."""
        return None

    def attend(self, label: Label, out: Tensor, q: Tensor, layer: int, tiles: Tiles) -> Iterator[Launch]:
        """Attend from each token's queries to the keys of its sequence, up to its own."""


class KVCache:
    """The keys and values of every token so far, in every layer, so that a new token need not redo them."""

    def __init__(self, model: Model, n_ctx: int, n_seq: int, remedy: str = "Use a smaller context.") -> None:
        self.config = c = model.config
        self.spare_cell = n_seq * n_ctx  # the warm-up writes from here on, where no sequence is
        shape = (c.n_kv_heads, self.spare_cell + WARM_UP_TOKENS, c.head_dim)
        devices = [model.device.of_layer(layer, c.n_layers) for layer in range(c.n_layers)]
        for device, n_layers in Counter(devices).items():
            n_bytes = cache_bytes(c, shape[1], model.dtype) // c.n_layers * n_layers
            device.require_memory(n_bytes, f"a KV cache for {n_seq * n_ctx} tokens", remedy)
        self.keys = [device.empty(shape, model.dtype) for device in devices]
        self.values = [device.empty(shape, model.dtype) for device in devices]
        # RoPE's angles depend on no input, so they are computed once, for every position in the cache.
        cos, sin = rope_tables(c.rope, c.head_dim, n_ctx)
        tables = {device: (device.upload(cos), device.upload(sin)) for device in model.device.members}
        self.angles = [tables[device] for device in devices]  # by layer


class ContiguousCache(Cache):
    """For a batch of one sequence, whose tokens lie one after the other in the cache."""

    def __init__(self, memory: KVCache, inputs: Inputs, partials: Partials) -> None:
        self._angles, self._eps, self._partials = memory.angles, memory.config.norm_eps, partials
        self.layers = [
            LayerCache(keys, values, inputs.first_cell, inputs.position)
            for keys, values in zip(memory.keys, memory.values, strict=True)
        ]

    def store(self, label: Label, q: Tensor, qkv: Tensor, layer: int, head_norm: Tensor | None) -> Launch:
        return rope(label, q, self.layers[layer], qkv, *self._angles[layer], head_norm, self._eps)

    def fused_store(self, label: Label, q: Tensor, qkv: NormProduct, layer: int, tiles: Tiles) -> Launch:
        return fused_rope(label, q, self.layers[layer], qkv, *self._angles[layer], tiles)

    def attend(self, label: Label, out: Tensor, q: Tensor, layer: int, tiles: Tiles) -> Iterator[Launch]:
        if len(q) > 1:
            yield flash_attention(label, out, q, self.layers[layer], tiles)
        else:  # one token would give too few programs, so its keys are split among several
            yield split_attention(label, self._partials, q, self.layers[layer], tiles)
            yield merge_attention(Label(f"{label.name} merge", layer), out, self._partials)


def cache_bytes(config: Config, n_tokens: int, dtype: torch.dtype) -> int:
    """A key and a value for each token, in each layer."""
    return 2 * n_tokens * config.n_layers * config.n_kv_heads * config.head_dim * dtype.itemsize


def frequencies(rope: RopeConfig, head_dim: int) -> Tensor:
    """Radians per position, for each pair of a head's elements: fast for the first, slow for the last."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    unscaled: Tensor = 1.0 / rope.theta**exponents
    if rope.kind != "llama3":
        return unscaled / rope.factor
    # Llama 3.1 stretches only the pairs that turned few times in the original context, and blends between.
    turns = rope.original_context * unscaled / (2 * math.pi)
    kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    return torch.lerp(unscaled / rope.factor, unscaled, kept)


def rope_tables(rope: RopeConfig, head_dim: int, n_positions: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [n_positions, head_dim / 2]."""
    angles = torch.outer(torch.arange(n_positions, dtype=torch.float32), frequencies(rope, head_dim))
    return angles.cos(), angles.sin()
