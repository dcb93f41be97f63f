"""The `Cache` that the forward pass gets from the engine. Compare it with `ContiguousCache`."""

from collections.abc import Iterator

from torch import Tensor

from streamscope.kernels.decode_attention import Partials, merge_attention
from streamscope.kernels.paged_attention import paged_chunk_attention, paged_split_attention
from streamscope.kernels.paged_cache import PagedLayer, Paging, paged_rope
from streamscope.kernels.tiles import Tiles
from streamscope.llama.kv_cache import Cache, KVCache
from streamscope.runtime.launch import Label, Launch


class PagedCache(Cache):
    """For a flat batch of several sequences. With `partials`, each of them has just one token."""

    def __init__(
        self, memory: KVCache, block_size: int, paging: Paging, n_sequences: int, partials: Partials | None
    ) -> None:
        self._angles, self._eps = memory.angles, memory.config.norm_eps
        self._n_sequences, self._partials = n_sequences, partials
        pairs = zip(memory.keys, memory.values, strict=True)
        self._layers = [PagedLayer(keys, values, block_size, paging) for keys, values in pairs]

    def store(self, label: Label, q: Tensor, qkv: Tensor, layer: int, head_norm: Tensor | None) -> Launch:
        return paged_rope(label, q, self._layers[layer], qkv, *self._angles[layer], head_norm, self._eps)

    def attend(self, label: Label, out: Tensor, q: Tensor, layer: int, tiles: Tiles) -> Iterator[Launch]:
        if self._partials is None:
            yield paged_chunk_attention(label, out, q, self._layers[layer], self._n_sequences, tiles)
        else:  # to the merge, the heads of all the sequences are simply more heads
            yield paged_split_attention(label, self._partials, q, self._layers[layer], tiles)
            yield merge_attention(Label(f"{label.name} merge", layer), out, self._partials)
