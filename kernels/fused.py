"""Fusion: RMSNorm, a matrix product and what follows it, in one launch.

A small kernel costs a launch, and a trip to memory and back, for almost no work. So the norm moves into
the product's loads, and RoPE or SwiGLU into its stores. Both combine two outputs that lie far apart, so a
program computes two tiles of the product. No arithmetic is written here: it is the plain kernels' own
helpers, which Triton inlines.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias
from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.matmul import matmul_tile
from streamscope.kernels.matvec import matvec_tile
from streamscope.kernels.prologue import sum_of_squares
from streamscope.kernels.rope import rotate_and_store
from streamscope.kernels.swiglu import gated
from streamscope.kernels.tiles import Tiles, warps_for
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def two_products(
    x_ptr: tl.tensor,  # [rows, K]
    norm_ptr: tl.tensor,  # [K]
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # [outputs, K]
    bias_ptr: tl.tensor,
    offs_m: tl.tensor,  # [BLOCK_M, 1]
    mask_m: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]
    mask_n: tl.tensor,
    APART: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The outputs `offs_n` of rmsnorm(x) @ weight.T + bias, and those APART further on."""
    squares = sum_of_squares(x_ptr, offs_m, mask_m, K, BLOCK_K)
    far_n = offs_n + APART
    if offs_m.shape[0] == 1:  # known when compiling
        squares = tl.sum(squares)
        near = matvec_tile(x_ptr, weight_ptr, offs_n, mask_n, K, BLOCK_K, norm_ptr, squares, eps)[None, :]
        far = matvec_tile(x_ptr, weight_ptr, far_n, mask_n, K, BLOCK_K, norm_ptr, squares, eps)[None, :]
    else:
        near = matmul_tile(
            x_ptr, weight_ptr, offs_m, mask_m, offs_n, mask_n, K, BLOCK_K, norm_ptr, squares, eps
        )
        far = matmul_tile(
            x_ptr, weight_ptr, offs_m, mask_m, far_n, mask_n, K, BLOCK_K, norm_ptr, squares, eps
        )
    return add_bias(near, bias_ptr, offs_n, mask_n), add_bias(far, bias_ptr, far_n, mask_n)


@triton.jit(do_not_specialize=["n_rows"])
def fused_swiglu_kernel(
    out_ptr: tl.tensor,  # [n_rows, WIDTH]
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # [2 * WIDTH, K]: gate, then up
    bias_ptr: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < n_rows, offs_n < WIDTH
    gate, up = two_products(
        x_ptr, norm_ptr, eps, weight_ptr, bias_ptr, offs_m, mask_m, offs_n, mask_n, WIDTH, K, BLOCK_K
    )
    tl.store(out_ptr + offs_m * WIDTH + offs_n[None, :], gated(gate, up), mask=mask_m & mask_n[None, :])


@triton.jit(do_not_specialize=["n_cells", "n_rows"])
def fused_rope_kernel(
    q_ptr: tl.tensor,
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # [(N_HEADS + 2 * N_KV_HEADS) * HEAD_DIM, K]
    bias_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    position_ptr: tl.tensor,
    n_cells: tl.tensor,
    n_rows: tl.tensor,
    N_HEADS: tl.constexpr,
    N_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    pairs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    head = tl.program_id(2).to(tl.int64)
    mask_m, mask_n, offs_n = tokens < n_rows, pairs < HALF, head * HEAD_DIM + pairs
    x, y = two_products(
        x_ptr, norm_ptr, eps, weight_ptr, bias_ptr, tokens, mask_m, offs_n, mask_n, HALF, K, BLOCK_K
    )
    rotate_and_store(
        x, y, tokens, head, pairs[None, :], mask_m & mask_n[None, :], q_ptr, cos_ptr, sin_ptr,
        keys_ptr, values_ptr, first_cell_ptr, position_ptr, n_cells, N_HEADS, N_KV_HEADS, HEAD_DIM,
    )  # fmt: skip


def _blocks(x: torch.Tensor, width: int, tiles: Tiles) -> dict[str, int]:
    n_rows, k = x.shape
    m, n, block_k = tiles.matmul if n_rows > 1 else (1, *tiles.matvec_for(k))
    return {"K": k, "BLOCK_M": m, "BLOCK_N": min(n, triton.next_power_of_2(width)), "BLOCK_K": block_k}


def fused_swiglu(
    label: Label,
    out: torch.Tensor,
    x: torch.Tensor,
    norm: torch.Tensor,
    eps: float,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    tiles: Tiles,
) -> Launch:
    """`rmsnorm`, the product and `swiglu`."""
    n_rows, width = out.shape
    blocks = _blocks(x, width, tiles)
    return Launch(
        label,
        fused_swiglu_kernel,
        grid=(triton.cdiv(n_rows, blocks["BLOCK_M"]), triton.cdiv(width, blocks["BLOCK_N"])),
        args=(out, x, norm, eps, weight, bias, n_rows),
        constants={"WIDTH": width, **blocks},
        family="product",
        bytes=size_of(out, x, norm, weight, bias),
        flops=2 * n_rows * weight.numel(),
        num_warps=warps_for(2 * blocks["BLOCK_M"] * blocks["BLOCK_N"]),
    )


def fused_rope(
    label: Label,
    q: torch.Tensor,
    cache: LayerCache,
    x: torch.Tensor,
    norm: torch.Tensor,
    eps: float,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    cos: torch.Tensor,
    sin: torch.Tensor,
    tiles: Tiles,
) -> Launch:
    """`rmsnorm`, the product and `rope`."""
    n_rows, n_heads, head_dim = q.shape
    n_kv_heads, n_cells, _ = cache.keys.shape
    blocks = _blocks(x, head_dim // 2, tiles)
    tiles_of_head = triton.cdiv(n_rows, blocks["BLOCK_M"]), triton.cdiv(head_dim // 2, blocks["BLOCK_N"])
    return Launch(
        label,
        fused_rope_kernel,
        grid=(*tiles_of_head, n_heads + 2 * n_kv_heads),
        args=(q, x, norm, eps, weight, bias, cos, sin, *cache, n_cells, n_rows),
        constants={"N_HEADS": n_heads, "N_KV_HEADS": n_kv_heads, "HEAD_DIM": head_dim, **blocks},
        family="product",
        bytes=size_of(q, x, norm, weight, bias) + n_rows * cache.bytes_per_token,
        flops=2 * n_rows * weight.numel(),
        num_warps=warps_for(2 * blocks["BLOCK_M"] * blocks["BLOCK_N"]),
    )
