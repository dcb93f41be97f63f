"""The device memory that a forward pass works in, allocated before the first token."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from streamscope.kernels.decode_attention import Partials
from streamscope.kernels.integer_matmul import Rounded
from streamscope.llama.model import Model


@dataclass(frozen=True)
class Activations:
    """What one kernel passes to the next: a row for each token. Every layer uses the same memory.

    What goes into a matrix product is in the model's dtype, and the rest in fp32. But a product that rounds
    its input to 8 bits gets fp32, so that nothing is rounded twice.
    """

    x: torch.Tensor  # the residual stream, to which each block adds: [tokens, hidden_size]
    normed: torch.Tensor  # x after RMSNorm: [tokens, hidden_size]
    qkv: torch.Tensor  # queries, keys and values: [tokens, (n_heads + 2 * n_kv_heads) * head_dim]
    q: torch.Tensor  # the queries after RoPE: [tokens, n_heads, head_dim]
    attended: torch.Tensor  # attention's result: [tokens, n_heads * head_dim]
    delta: torch.Tensor  # what a block adds to x: [tokens, hidden_size]
    gate_up: torch.Tensor  # SwiGLU's two inputs: [tokens, 2 * ffn_size]
    gated: torch.Tensor  # SwiGLU's result: [tokens, ffn_size]
    final: torch.Tensor  # x after the last norm: [tokens, hidden_size]
    partials: Partials  # one token's attention, for each slice of the keys
    rounded: Rounded | None  # a product's input in 8 bits, where integers are multiplied

    @classmethod
    def allocate(cls, model: Model, n_tokens: int) -> "Activations":
        c, empty, fp32 = model.config, model.device.empty, torch.float32
        # An upper bound: each of the buffers below, as if it were fp32.
        width = 4 * c.hidden_size + (3 * c.n_heads + 2 * c.n_kv_heads) * c.head_dim + 3 * c.ffn_size
        model.device.require_memory(
            n_tokens * width * fp32.itemsize, f"a micro-batch of {n_tokens} tokens", "Use a smaller --ubatch."
        )
        rounds = model.multiplies_integers
        widest = max(c.hidden_size, c.ffn_size, c.n_heads * c.head_dim)
        factor = fp32 if rounds else model.dtype
        return cls(
            x=empty((n_tokens, c.hidden_size), fp32),
            normed=empty((n_tokens, c.hidden_size), factor),
            qkv=empty((n_tokens, (c.n_heads + 2 * c.n_kv_heads) * c.head_dim), fp32),
            q=empty((n_tokens, c.n_heads, c.head_dim), model.dtype),
            attended=empty((n_tokens, c.n_heads * c.head_dim), factor),
            delta=empty((n_tokens, c.hidden_size), fp32),
            gate_up=empty((n_tokens, 2 * c.ffn_size), fp32),
            gated=empty((n_tokens, c.ffn_size), factor),
            final=empty((n_tokens, c.hidden_size), fp32),
            partials=Partials.allocate(empty, c.n_heads, c.head_dim, model.tiles),
            rounded=Rounded.allocate(empty, n_tokens, widest) if rounds else None,
        )

    def first(self, n_tokens: int) -> "Activations":
        """The same memory, cut to a smaller batch."""
        cut: dict[str, Any] = {
            name: rows[:n_tokens] for name, rows in vars(self).items() if torch.is_tensor(rows)
        }
        return replace(self, **cut)


class Mean(NamedTuple):
    """The mean of a whole batch's final hidden states. Each micro-batch adds its part."""

    result: torch.Tensor  # [hidden_size]
    rows_before: torch.Tensor  # as in `Inputs`
    batch_size: torch.Tensor


@dataclass(frozen=True)
class Outputs:
    """Where a micro-batch's results go. What is None is not computed."""

    indices: torch.Tensor  # which of the tokens are outputs: [outputs]
    rows: torch.Tensor | None = None  # the final hidden state of each output token: [outputs, hidden_size]
    logits: torch.Tensor | None = None  # [outputs, vocab_size]
    mean: Mean | None = None
