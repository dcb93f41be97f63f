"""Rotary position embedding (RoPE), and the write to the KV cache.

A head's elements form pairs, each element with the one half a head away. Every pair is rotated by an
angle that grows with the token's position, so the product of a query and a key depends only on how
far apart they are. Rotated keys go straight into the cache, and the values with them, unrotated.

Qwen3 first applies RMSNorm to each query head and key head.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.rmsnorm import normalize
from streamscope.kernels.tiles import next_power_of_2
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def load_head(
    qkv_ptr: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    pairs: tl.tensor,
    mask: tl.tensor,
    head_norm_ptr: tl.tensor,
    eps: tl.tensor,
    N_HEADS: tl.constexpr,
    N_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Its two halves, in fp32."""
    HALF: tl.constexpr = HEAD_DIM // 2
    source = qkv_ptr + (token * (N_HEADS + 2 * N_KV_HEADS) + head) * HEAD_DIM + pairs
    x = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    y = tl.load(source + HALF, mask=mask, other=0.0).to(tl.float32)
    if head_norm_ptr is not None and head < N_HEADS + N_KV_HEADS:
        norm_ptr, squares = head_norm_ptr + (head >= N_HEADS) * HEAD_DIM + pairs, tl.sum(x * x + y * y)
        x = normalize(x, tl.load(norm_ptr, mask=mask), squares, eps, HEAD_DIM)
        y = normalize(y, tl.load(norm_ptr + HALF, mask=mask), squares, eps, HEAD_DIM)
    return x, y


@triton.jit
def rotate_and_store(
    x: tl.tensor,  # the first of each pair, in fp32
    y: tl.tensor,  # the second
    token: tl.tensor,
    head: tl.tensor,  # the query heads come first, then the key heads, then the value heads
    pairs: tl.tensor,
    mask: tl.tensor,
    q_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    position: tl.tensor,
    cell: tl.tensor,
    n_cells: tl.tensor,
    N_HEADS: tl.constexpr,
    N_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    if head < N_HEADS + N_KV_HEADS:
        cos = tl.load(cos_ptr + position * HALF + pairs, mask=mask)
        sin = tl.load(sin_ptr + position * HALF + pairs, mask=mask)
        x, y = x * cos - y * sin, x * sin + y * cos

    if head < N_HEADS:
        to = q_ptr + (token * N_HEADS + head) * HEAD_DIM
    else:
        cache_ptr = keys_ptr if head < N_HEADS + N_KV_HEADS else values_ptr
        kv_head = (head - N_HEADS) % N_KV_HEADS
        to = cache_ptr + (kv_head * n_cells + cell) * HEAD_DIM
    tl.store(to + pairs, x, mask=mask)
    tl.store(to + pairs + HALF, y, mask=mask)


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
    head_norm_ptr: tl.tensor,  # [2, HEAD_DIM]: for queries, then for keys. Or None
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
    position = tl.load(position_ptr) + token
    x, y = load_head(qkv_ptr, token, head, pairs, mask, head_norm_ptr, eps, N_HEADS, N_KV_HEADS, HEAD_DIM)
    rotate_and_store(
        x, y, token, head, pairs, mask, q_ptr, cos_ptr, sin_ptr, keys_ptr, values_ptr,
        position, tl.load(first_cell_ptr) + position, n_cells, N_HEADS, N_KV_HEADS, HEAD_DIM,
    )  # fmt: skip


def rope(
    label: Label,
    q: torch.Tensor,
    cache: LayerCache,
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    head_norm: torch.Tensor | None = None,
    eps: float = 0.0,
) -> Launch:
    """Rotate the queries in qkv into q and its keys into the cache, and copy its values there."""
    n_tokens, n_heads, head_dim = q.shape
    n_kv_heads, n_cells, _ = cache.keys.shape
    return Launch(
        label,
        rope_kernel,
        grid=(n_tokens, n_heads + 2 * n_kv_heads),
        args=(q, qkv, cos, sin, *cache, n_cells, head_norm, eps),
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
