"""Rotary position embedding (RoPE), and the write to the KV cache.

A head's elements form pairs, each element with the one half a head away. Every pair is rotated by an
angle that grows with the token's position, so the product of a query and a key depends only on how
far apart they are. Rotated keys go straight into the cache, and the values with them, unrotated.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.kv_cache import KVCache
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit(do_not_specialize=["n_cells"])
def rope_kernel(
    q_ptr: tl.tensor,  # [tokens, N_HEADS, HEAD_DIM]
    qkv_ptr: tl.tensor,  # [tokens, N_HEADS + 2 * N_KV_HEADS, HEAD_DIM]: queries, then keys, then values
    cos_ptr: tl.tensor,  # [positions, HEAD_DIM / 2]
    sin_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # [N_KV_HEADS, n_cells, HEAD_DIM]
    values_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    position_ptr: tl.tensor,
    n_cells: tl.tensor,
    N_HEADS: tl.constexpr,
    N_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)  # the query heads come first, then the key heads
    position = tl.load(position_ptr) + token
    offs = tl.arange(0, BLOCK_HALF)
    mask = offs < HALF

    source = qkv_ptr + (token * (N_HEADS + 2 * N_KV_HEADS) + head) * HEAD_DIM + offs
    x = tl.load(source, mask=mask).to(tl.float32)
    y = tl.load(source + HALF, mask=mask).to(tl.float32)
    cos = tl.load(cos_ptr + position * HALF + offs, mask=mask)
    sin = tl.load(sin_ptr + position * HALF + offs, mask=mask)
    rotated_x = x * cos - y * sin
    rotated_y = x * sin + y * cos

    if head < N_HEADS:
        offs_q = (token * N_HEADS + head) * HEAD_DIM + offs
        tl.store(q_ptr + offs_q, rotated_x, mask=mask)
        tl.store(q_ptr + offs_q + HALF, rotated_y, mask=mask)
    else:
        offs_cache = ((head - N_HEADS) * n_cells + tl.load(first_cell_ptr) + position) * HEAD_DIM + offs
        tl.store(keys_ptr + offs_cache, rotated_x, mask=mask)
        tl.store(keys_ptr + offs_cache + HALF, rotated_y, mask=mask)
        value = source + N_KV_HEADS * HEAD_DIM
        tl.store(values_ptr + offs_cache, tl.load(value, mask=mask), mask=mask)
        tl.store(values_ptr + offs_cache + HALF, tl.load(value + HALF, mask=mask), mask=mask)


def rope(
    label: Label, q: torch.Tensor, cache: KVCache, qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> Launch:
    """Rotate the queries in qkv into q and its keys into the cache, and copy its values there."""
    n_tokens, n_heads, head_dim = q.shape
    n_kv_heads, n_cells, _ = cache.keys.shape
    return Launch(
        label,
        rope_kernel,
        grid=(n_tokens, n_heads + n_kv_heads),
        args=(q, qkv, cos, sin, *cache, n_cells),
        constants={
            "N_HEADS": n_heads,
            "N_KV_HEADS": n_kv_heads,
            "HEAD_DIM": head_dim,
            "BLOCK_HALF": triton.next_power_of_2(head_dim // 2),
        },
        bytes=size_of(q, qkv) + n_tokens * (cache.bytes_per_token + head_dim * cos.element_size()),
        flops=3 * n_tokens * (n_heads + n_kv_heads) * head_dim,
        num_warps=1,
    )
