"""Attention over the paged cache, for many sequences in one launch.

These are `decode_attention.py` and `flash_attention.py` with one more axis in the grid: the sequence. A
program reads its sequence's length, and hands its block table to online softmax, which looks up where each
block of keys lies. Nothing is gathered or copied first.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.decode_attention import Partials, attend_to_slice
from streamscope.kernels.online_softmax import attend, heads_per_block, padded_head
from streamscope.kernels.paged_cache import PagedLayer
from streamscope.kernels.tiles import Tiles, cdiv, next_power_of_2
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit(do_not_specialize=["n_cells"])
def paged_split_attention_kernel(
    acc_ptr: tl.tensor,  # [sequences * heads, SPLITS, HEAD_DIM]
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    q_ptr: tl.tensor,  # [sequences, heads, HEAD_DIM]: one token of each
    keys_ptr: tl.tensor,  # [heads / GROUP, n_cells, HEAD_DIM]
    values_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_starts_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    n_cells: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # of the cache, in cells
    BLOCK_D: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
) -> None:
    split, sequence, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    first_head = (sequence * tl.num_programs(2) + kv_head) * GROUP
    position = tl.load(lengths_ptr + sequence) - 1
    block_table_ptr = block_tables_ptr + tl.load(table_starts_ptr + sequence)
    row = kv_head * n_cells * HEAD_DIM
    attend_to_slice(
        acc_ptr, maximum_ptr, total_ptr, q_ptr, keys_ptr + row, values_ptr + row, first_head, position, split,
        GROUP, HEAD_DIM, SPLITS, BLOCK_GROUP, BLOCK_D, BLOCK_KEYS, block_table_ptr, BLOCK_SIZE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n_cells"])
def paged_chunk_attention_kernel(
    out_ptr: tl.tensor,  # [tokens, heads, HEAD_DIM]
    q_ptr: tl.tensor,  # [tokens, heads, HEAD_DIM]: a chunk of each sequence, one after the other
    keys_ptr: tl.tensor,  # [heads / GROUP, n_cells, HEAD_DIM]
    values_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_starts_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    n_cells: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    sequence, kv_head = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first_token = tl.load(query_starts_ptr + sequence)
    n_tokens = tl.load(query_starts_ptr + sequence + 1) - first_token
    first_position = tl.load(lengths_ptr + sequence) - n_tokens  # a chunk is the end of its sequence

    # Each token has GROUP queries for these keys. One program takes them all, since a chunk may be one token.
    first_query, n_queries = tl.program_id(0) * BLOCK_QUERIES, n_tokens * GROUP
    queries = first_query + tl.arange(0, BLOCK_QUERIES)
    tokens, offs_d = queries // GROUP, tl.arange(0, BLOCK_D)[None, :]
    heads = ((first_token + tokens) * tl.num_programs(2) + kv_head) * GROUP + queries % GROUP
    offs = heads[:, None] * HEAD_DIM + offs_d
    mask = (queries[:, None] < n_queries) & (offs_d < HEAD_DIM)
    q = tl.load(q_ptr + offs, mask=mask, other=0.0)

    # The grid has room for the longest chunk. A program past the end of its own has no keys to look at.
    end = first_position + tl.cdiv(tl.minimum(first_query + BLOCK_QUERIES, n_queries), GROUP)
    end = tl.where(first_query < n_queries, end, 0)
    block_table_ptr = block_tables_ptr + tl.load(table_starts_ptr + sequence)
    row = kv_head * n_cells * HEAD_DIM
    acc, _, total = attend(
        q, first_position + tokens, keys_ptr + row, values_ptr + row, 0, end,
        HEAD_DIM, BLOCK_D, BLOCK_KEYS, block_table_ptr, BLOCK_SIZE,
    )  # fmt: skip
    tl.store(out_ptr + offs, acc / tl.maximum(total, 1.0)[:, None], mask=mask)  # with any key, total >= 1


def paged_split_attention(
    label: Label, partials: Partials, q: torch.Tensor, cache: PagedLayer, tiles: Tiles
) -> Launch:
    """Attend from one token of each sequence to each slice of its keys. `merge_attention` follows."""
    n_kv_heads, n_cells, _ = cache.keys.shape
    n_splits, constants = partials.acc.shape[1], _constants(q, cache, tiles)
    return Launch(
        label,
        paged_split_attention_kernel,
        grid=(n_splits, len(q), n_kv_heads),
        args=(*partials, q, cache.keys, cache.values, *cache.paging[-3:], n_cells),
        constants={**constants, "SPLITS": n_splits, "BLOCK_GROUP": next_power_of_2(constants["GROUP"])},
        family="attention",
        bytes=size_of(q, *partials),
        bytes_per_position=cache.bytes_per_token,
        flops_per_position=4 * q[0].numel(),
    )


def paged_chunk_attention(
    label: Label, out: torch.Tensor, q: torch.Tensor, cache: PagedLayer, n_sequences: int, tiles: Tiles
) -> Launch:
    """Attend from each token of a flat batch to the keys of its sequence, up to its own."""
    n_kv_heads, n_cells, _ = cache.keys.shape
    constants = _constants(q, cache, tiles)
    block_queries = heads_per_block(tiles.attention_queries, q, tiles.attention_bytes)
    return Launch(
        label,
        paged_chunk_attention_kernel,
        grid=(cdiv(len(q) * constants["GROUP"], block_queries), n_sequences, n_kv_heads),
        args=(out, q, cache.keys, cache.values, *cache.paging[-4:], n_cells),
        constants={**constants, "BLOCK_QUERIES": block_queries},
        family="attention",
        bytes=size_of(out, q),
        bytes_per_position=cache.bytes_per_token,
        flops_per_position=4 * q[0].numel(),
        num_warps=tiles.attention_warps,
        num_stages=tiles.attention_stages,
    )


def _constants(q: torch.Tensor, cache: PagedLayer, tiles: Tiles) -> dict[str, int]:
    _, n_heads, head_dim = q.shape
    return {
        "GROUP": n_heads // len(cache.keys),
        "HEAD_DIM": head_dim,
        "BLOCK_SIZE": cache.block_size,
        "BLOCK_D": padded_head(head_dim),
        # A turn of the loop must stay inside one block of the cache.
        "BLOCK_KEYS": min(cache.block_size, heads_per_block(tiles.attention_keys, q, tiles.attention_bytes)),
    }
