"""Attention for a single token, split over the keys.

One token has too few queries to keep a GPU busy, but many keys. So each program takes one slice of the
keys, for all the query heads that share them, and a second kernel merges the slices with the same
correction that online softmax uses between blocks. The number of slices is fixed and their length
follows the position, so the grid never changes and a graph can replay it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.online_softmax import attend, heads_per_block, padded_head
from streamscope.kernels.tiles import Tiles, next_power_of_2
from streamscope.runtime.launch import Label, Launch, size_of


class Partials(NamedTuple):
    """What online softmax knows after each slice of the keys, in fp32."""

    acc: torch.Tensor  # [heads, splits, head_dim]
    maximum: torch.Tensor  # [heads, splits]
    total: torch.Tensor  # [heads, splits]

    @classmethod
    def allocate(
        cls, empty: Callable[..., torch.Tensor], n_heads: int, head_dim: int, tiles: Tiles
    ) -> "Partials":
        slices = (n_heads, tiles.attention_splits)
        return cls(*(empty(shape, torch.float32) for shape in ((*slices, head_dim), slices, slices)))

    def first(self, n_heads: int) -> "Partials":
        return Partials(*(each[:n_heads] for each in self))


@triton.jit
def attend_to_slice(
    acc_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # of the one head that these GROUP query heads share
    values_ptr: tl.tensor,
    first_head: tl.tensor,
    position: tl.tensor,
    split: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    block_table_ptr: tl.tensor = None,  # as for `attend`
    BLOCK_SIZE: tl.constexpr = 0,
) -> None:
    heads = first_head + tl.arange(0, BLOCK_GROUP)
    mask_heads = tl.arange(0, BLOCK_GROUP) < GROUP
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask = mask_heads[:, None] & (offs_d < HEAD_DIM)
    q = tl.load(q_ptr + heads[:, None] * HEAD_DIM + offs_d, mask=mask, other=0.0)

    # Slices are whole blocks, so early in a text the last ones are empty. They report a maximum of -inf.
    slice_length = tl.cdiv(position + 1, SPLITS * BLOCK_KEYS) * BLOCK_KEYS
    start = split * slice_length
    end = tl.minimum(start + slice_length, position + 1)

    positions = tl.full((BLOCK_GROUP,), position, dtype=tl.int32)
    acc, maximum, total = attend(
        q,
        positions,
        keys_ptr,
        values_ptr,
        start,
        end,
        HEAD_DIM,
        BLOCK_D,
        BLOCK_KEYS,
        block_table_ptr,
        BLOCK_SIZE,
    )

    offs_slice = heads * SPLITS + split
    tl.store(acc_ptr + offs_slice[:, None] * HEAD_DIM + offs_d, acc, mask=mask)
    tl.store(maximum_ptr + offs_slice, maximum, mask=mask_heads)
    tl.store(total_ptr + offs_slice, total, mask=mask_heads)


@triton.jit(do_not_specialize=["n_cells"])
def split_attention_kernel(
    acc_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    q_ptr: tl.tensor,  # [heads, HEAD_DIM]
    keys_ptr: tl.tensor,  # [heads / GROUP, n_cells, HEAD_DIM]
    values_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    position_ptr: tl.tensor,
    n_cells: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence = (kv_head * n_cells + tl.load(first_cell_ptr)) * HEAD_DIM
    attend_to_slice(
        acc_ptr, maximum_ptr, total_ptr, q_ptr, keys_ptr + sequence, values_ptr + sequence, kv_head * GROUP,
        tl.load(position_ptr), split, GROUP, HEAD_DIM, SPLITS, BLOCK_GROUP, BLOCK_D, BLOCK_KEYS,
    )  # fmt: skip


@triton.jit
def merge_attention_kernel(
    out_ptr: tl.tensor,  # [heads, HEAD_DIM]
    acc_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    offs_slice = head * SPLITS + tl.arange(0, SPLITS)
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < HEAD_DIM
    acc = tl.load(acc_ptr + offs_slice[:, None] * HEAD_DIM + offs_d[None, :], mask=mask[None, :], other=0.0)
    maximum = tl.load(maximum_ptr + offs_slice)
    total = tl.load(total_ptr + offs_slice)

    correction = tl.exp(maximum - tl.max(maximum))  # zero for an empty slice
    out = tl.sum(acc * correction[:, None], axis=0) / tl.sum(total * correction)
    tl.store(out_ptr + head * HEAD_DIM + offs_d, out, mask=mask)


def split_attention(
    label: Label, partials: Partials, q: torch.Tensor, cache: LayerCache, tiles: Tiles
) -> Launch:
    """Attend from one token's queries to each slice of the cached keys."""
    n_heads, n_splits, head_dim = partials.acc.shape
    n_kv_heads, n_cells, _ = cache.keys.shape
    group = n_heads // n_kv_heads
    return Launch(
        label,
        split_attention_kernel,
        grid=(n_kv_heads, n_splits),
        args=(*partials, q, *cache, n_cells),
        constants={
            "GROUP": group,
            "HEAD_DIM": head_dim,
            "SPLITS": n_splits,
            "BLOCK_GROUP": next_power_of_2(group),
            "BLOCK_D": padded_head(head_dim),
            "BLOCK_KEYS": heads_per_block(tiles.attention_keys, q, tiles.attention_bytes),
        },
        family="attention",
        bytes=size_of(q, *partials) + cache.bytes_per_token,
        flops=4 * q.numel(),
        bytes_per_position=cache.bytes_per_token,
        flops_per_position=4 * q.numel(),
    )


def merge_attention(label: Label, out: torch.Tensor, partials: Partials) -> Launch:
    """Combine the slices into each head's result."""
    n_heads, n_splits, head_dim = partials.acc.shape
    return Launch(
        label,
        merge_attention_kernel,
        grid=(n_heads,),
        args=(out, *partials),
        constants={"HEAD_DIM": head_dim, "SPLITS": n_splits, "BLOCK_D": padded_head(head_dim)},
        family="attention",
        bytes=size_of(out, *partials),
        flops=2 * partials.acc.numel(),
    )
