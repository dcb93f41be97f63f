"""The paged KV cache, and the kernel that writes to it.

The memory is that of `kv_cache.py`: a row of cells for each head. But here a sequence's cells lie in blocks
anywhere in that row, and a batch has tokens of many sequences. So the host works out each token's position
and its cell, which is called its slot. The rest is `rope.py`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from streamscope.kernels.rope import load_head, rotate_and_store
from streamscope.kernels.tiles import next_power_of_2
from streamscope.runtime.launch import Label, Launch, size_of

NO_SLOT = tl.constexpr(-1)  # for a token that only pads the batch


class Paging(NamedTuple):
    """Where a flat batch is in the cache. It is in device memory, so that a graph can be replayed."""

    positions: torch.Tensor  # of each token, in its sequence: [tokens]
    slot_mapping: torch.Tensor  # each token's cell: [tokens]
    query_starts: torch.Tensor  # each sequence's first token in the batch: [sequences + 1]
    lengths: torch.Tensor  # of each sequence, with these tokens: [sequences]
    table_starts: torch.Tensor  # where each one's table begins in `block_tables`: [sequences]
    block_tables: torch.Tensor  # the blocks of each sequence, one table after the other


class PagedLayer(NamedTuple):
    keys: torch.Tensor  # [kv_heads, cells, head_dim]
    values: torch.Tensor
    block_size: int  # in cells
    paging: Paging

    @property
    def bytes_per_token(self) -> int:
        n_kv_heads, _, head_dim = self.keys.shape
        return 2 * n_kv_heads * head_dim * self.keys.element_size()


@triton.jit(do_not_specialize=["n_cells"])
def paged_rope_kernel(
    q_ptr: tl.tensor,  # [tokens, N_HEADS, HEAD_DIM]
    qkv_ptr: tl.tensor,  # [tokens, N_HEADS + 2 * N_KV_HEADS, HEAD_DIM]
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # [N_KV_HEADS, n_cells, HEAD_DIM]
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    n_cells: tl.tensor,
    head_norm_ptr: tl.tensor,
    eps: tl.tensor,
    N_HEADS: tl.constexpr,
    N_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    pairs = tl.arange(0, BLOCK_HALF)
    mask = pairs < HEAD_DIM // 2
    position, slot = tl.load(positions_ptr + token), tl.load(slot_mapping_ptr + token)
    if slot != NO_SLOT:
        x, y = load_head(qkv_ptr, token, head, pairs, mask, head_norm_ptr, eps, N_HEADS, N_KV_HEADS, HEAD_DIM)
        rotate_and_store(
            x, y, token, head, pairs, mask, q_ptr, cos_ptr, sin_ptr,
            keys_ptr, values_ptr, position, slot, n_cells, N_HEADS, N_KV_HEADS, HEAD_DIM,
        )  # fmt: skip


def paged_rope(
    label: Label,
    q: torch.Tensor,
    cache: PagedLayer,
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    head_norm: torch.Tensor | None = None,
    eps: float = 0.0,
) -> Launch:
    """Rotate the queries in qkv into q and its keys into their slots, and copy its values there."""
    n_tokens, n_heads, head_dim = q.shape
    n_kv_heads, n_cells, _ = cache.keys.shape
    places = cache.paging.positions, cache.paging.slot_mapping
    return Launch(
        label,
        paged_rope_kernel,
        grid=(n_tokens, n_heads + 2 * n_kv_heads),
        args=(q, qkv, cos, sin, cache.keys, cache.values, *places, n_cells, head_norm, eps),
        constants={
            "N_HEADS": n_heads,
            "N_KV_HEADS": n_kv_heads,
            "HEAD_DIM": head_dim,
            "BLOCK_HALF": next_power_of_2(head_dim // 2),
        },
        bytes=size_of(q, qkv, head_norm) + n_tokens * (cache.bytes_per_token + head_dim * cos.element_size()),
        flops=3 * n_tokens * (n_heads + n_kv_heads) * head_dim,
        num_warps=1,
    )
