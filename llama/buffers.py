"""All the device memory that a forward pass works in, allocated before the first token."""

from dataclasses import dataclass, replace

import torch

from streamscope.kernels.decode_attention import Partials
from streamscope.kernels.kv_cache import KVCache
from streamscope.kernels.tiles import TILES
from streamscope.llama.batch import Inputs
from streamscope.llama.loading.memory import cache_bytes
from streamscope.llama.model import Model
from streamscope.llama.rope_table import rope_table

WARM_UP_TOKENS = 2  # these compile the same kernels as any prompt


@dataclass(frozen=True)
class Activations:
    """A row per token, shared by all layers. What feeds a matrix product is in the model's dtype."""

    x: torch.Tensor  # the residual stream, in fp32
    normed: torch.Tensor
    qkv: torch.Tensor
    q: torch.Tensor
    attended: torch.Tensor
    delta: torch.Tensor  # what a block adds to x
    gate_up: torch.Tensor
    gated: torch.Tensor
    final: torch.Tensor  # x after the last norm
    partials: Partials  # for one token only

    @classmethod
    def allocate(cls, model: Model, n_tokens: int) -> "Activations":
        c, empty, fp32 = model.config, model.device.empty, torch.float32
        # An upper bound: each of the buffers below, as if it were fp32.
        width = 4 * c.hidden_size + (3 * c.n_heads + 2 * c.n_kv_heads) * c.head_dim + 3 * c.ffn_size
        model.device.require_memory(
            n_tokens * width * fp32.itemsize, f"a micro-batch of {n_tokens} tokens", "Use a smaller --ubatch."
        )
        slices = (c.n_heads, TILES[model.device.kind].attention_splits)
        return cls(
            x=empty((n_tokens, c.hidden_size), fp32),
            normed=empty((n_tokens, c.hidden_size), model.dtype),
            qkv=empty((n_tokens, (c.n_heads + 2 * c.n_kv_heads) * c.head_dim), fp32),
            q=empty((n_tokens, c.n_heads, c.head_dim), model.dtype),
            attended=empty((n_tokens, c.n_heads * c.head_dim), model.dtype),
            delta=empty((n_tokens, c.hidden_size), fp32),
            gate_up=empty((n_tokens, 2 * c.ffn_size), fp32),
            gated=empty((n_tokens, c.ffn_size), model.dtype),
            final=empty((n_tokens, c.hidden_size), fp32),
            partials=Partials(empty((*slices, c.head_dim), fp32), empty(slices, fp32), empty(slices, fp32)),
        )

    def first(self, n_tokens: int) -> "Activations":
        """The same memory, cut to a smaller batch."""
        return replace(
            self, **{name: rows[:n_tokens] for name, rows in vars(self).items() if name != "partials"}
        )


class History:
    """What attention knows of earlier tokens: each layer's KV cache, and each position's angles."""

    def __init__(self, model: Model, n_ctx: int, n_seq: int) -> None:
        c, device = model.config, model.device
        self.spare_cell = n_seq * n_ctx  # where a warm-up writes, so that it spoils no sequence
        shape = (c.n_kv_heads, self.spare_cell + WARM_UP_TOKENS, c.head_dim)
        n_bytes = cache_bytes(c, shape[1], model.dtype)
        device.require_memory(n_bytes, f"a KV cache for {n_seq * n_ctx} tokens", "Use a smaller context.")
        self._keys = [device.empty(shape, model.dtype) for _ in range(c.n_layers)]
        self._values = [device.empty(shape, model.dtype) for _ in range(c.n_layers)]
        self.cos, self.sin = (device.upload(table) for table in rope_table(c.rope, c.head_dim, n_ctx))

    def cache(self, layer: int, inputs: Inputs) -> KVCache:
        return KVCache(self._keys[layer], self._values[layer], inputs.first_cell, inputs.position)


@dataclass(frozen=True)
class Outputs:
    """Where a micro-batch's results go. What is None is not computed."""

    rows: torch.Tensor | None  # [outputs, hidden]: the final hidden state of each output token
    logits: torch.Tensor | None  # [outputs, vocabulary]
    mean: torch.Tensor | None  # [hidden]
