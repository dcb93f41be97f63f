"""Solution: rotate the queries into q and the keys into the cache, and copy the values there."""

import torch
import triton
import triton.language as tl


@triton.jit
def rope_kernel(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    position_ptr: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    cells: tl.tensor,
    half: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    pairs = tl.arange(0, BLOCK)
    mask = pairs < half
    source = qkv_ptr + (token * (heads + 2 * kv_heads) + head) * 2 * half
    x = tl.load(source + pairs, mask=mask)
    y = tl.load(source + half + pairs, mask=mask)

    position = tl.load(position_ptr) + token
    if head < heads + kv_heads:
        cos = tl.load(cos_ptr + position * half + pairs, mask=mask)
        sin = tl.load(sin_ptr + position * half + pairs, mask=mask)
        x, y = x * cos - y * sin, x * sin + y * cos

    cell = tl.load(first_cell_ptr) + position
    if head < heads:
        target = q_ptr + (token * heads + head) * 2 * half
    elif head < heads + kv_heads:
        target = keys_ptr + ((head - heads) * cells + cell) * 2 * half
    else:
        target = values_ptr + ((head - heads - kv_heads) * cells + cell) * 2 * half
    tl.store(target + pairs, x, mask=mask)
    tl.store(target + half + pairs, y, mask=mask)


def rope_and_cache(
    q: torch.Tensor,  # [tokens, heads, head_dim]
    keys: torch.Tensor,  # [kv_heads, cells, head_dim]: position p is in cell first_cell + p
    values: torch.Tensor,  # the same
    qkv: torch.Tensor,  # [tokens, heads + 2 * kv_heads, head_dim], fp32: queries, then keys, then values
    cos: torch.Tensor,  # [positions, head_dim / 2], fp32: of each pair's angle
    sin: torch.Tensor,  # the same
    first_cell: torch.Tensor,  # one int32
    position: torch.Tensor,  # one int32: that of the first token
) -> None:
    (tokens, heads, head_dim), (kv_heads, cells, _) = q.shape, keys.shape
    half = head_dim // 2
    tensors = q, keys, values, qkv, cos, sin, first_cell, position
    grid = (tokens, heads + 2 * kv_heads)
    rope_kernel[grid](*tensors, heads, kv_heads, cells, half, BLOCK=triton.next_power_of_2(half))
