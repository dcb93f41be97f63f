"""Causal flash attention, for the many tokens of a prompt.

A program takes one head's queries for a block of tokens, and runs online softmax over the cached keys.
It is causal: no token sees a later one, so the loop stops at the block's own last position. Queries
are grouped: GROUP consecutive query heads read the same key and value head.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.online_softmax import attend, heads_per_block, padded_head
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit(do_not_specialize=["n_cells", "n_tokens"])
def flash_attention_kernel(
    out_ptr: tl.tensor,  # [n_tokens, N_HEADS, HEAD_DIM]
    q_ptr: tl.tensor,  # [n_tokens, N_HEADS, HEAD_DIM]
    keys_ptr: tl.tensor,  # [N_HEADS / GROUP, n_cells, HEAD_DIM]
    values_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    position_ptr: tl.tensor,
    n_cells: tl.tensor,
    n_tokens: tl.tensor,
    N_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    first_token = tl.program_id(0) * BLOCK_QUERIES
    head = tl.program_id(1).to(tl.int64)
    tokens = first_token + tl.arange(0, BLOCK_QUERIES)
    offs_d = tl.arange(0, BLOCK_D)
    offs = (tokens[:, None] * N_HEADS + head) * HEAD_DIM + offs_d[None, :]
    mask = (tokens[:, None] < n_tokens) & (offs_d[None, :] < HEAD_DIM)
    q = tl.load(q_ptr + offs, mask=mask, other=0.0)

    position = tl.load(position_ptr)
    end = position + tl.minimum(first_token + BLOCK_QUERIES, n_tokens)
    sequence = (head // GROUP * n_cells + tl.load(first_cell_ptr)) * HEAD_DIM
    acc, _, total = attend(
        q,
        position + tokens,
        keys_ptr + sequence,
        values_ptr + sequence,
        0,
        end,
        HEAD_DIM,
        BLOCK_D,
        BLOCK_KEYS,
    )
    tl.store(out_ptr + offs, acc / total[:, None], mask=mask)


def flash_attention(
    label: Label, out: torch.Tensor, q: torch.Tensor, cache: LayerCache, tiles: Tiles
) -> Launch:
    """out = softmax(q @ keys.T / sqrt(head_dim)) @ values, each token over the keys up to its own."""
    n_tokens, n_heads, head_dim = q.shape
    n_kv_heads, n_cells, _ = cache.keys.shape
    block_queries = heads_per_block(tiles.attention_queries, q, tiles.attention_bytes)
    return Launch(
        label,
        flash_attention_kernel,
        grid=(cdiv(n_tokens, block_queries), n_heads),
        args=(out, q, *cache, n_cells, n_tokens),
        constants={
            "N_HEADS": n_heads,
            "GROUP": n_heads // n_kv_heads,
            "HEAD_DIM": head_dim,
            "BLOCK_D": padded_head(head_dim),
            "BLOCK_QUERIES": block_queries,
            "BLOCK_KEYS": heads_per_block(tiles.attention_keys, q, tiles.attention_bytes),
        },
        family="attention",
        bytes=size_of(out, q) + n_tokens * cache.bytes_per_token,
        flops=2 * q.numel() * (n_tokens + 1),
        bytes_per_position=cache.bytes_per_token,
        flops_per_position=4 * q.numel(),
        num_warps=tiles.attention_warps,
        num_stages=tiles.attention_stages,
    )
