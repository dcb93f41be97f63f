"""Tiled matrix multiplication, for the many tokens of a prompt.

Each program owns one tile of the result and walks along the shared dimension K. A tile of weights is
loaded once and used for BLOCK_M tokens, so arithmetic sets the speed, not memory. `tl.dot` gets its
operands in the model's dtype, which a GPU's tensor cores need, and accumulates in fp32.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias, add_residual
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def matmul_step(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N]
    x: tl.tensor,  # [BLOCK_M, BLOCK_K]
    weight_ptr: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]: which rows of the weights
    mask_n: tl.tensor,
    offs_k: tl.tensor,  # [1, BLOCK_K]: which columns
    K: tl.constexpr,
) -> tl.tensor:
    mask = mask_n[:, None] & (offs_k < K)
    weight = tl.load(weight_ptr + offs_n[:, None] * K + offs_k, mask=mask, other=0.0)
    # Without "ieee", a GPU would round fp32 operands to 10 bits of mantissa.
    return tl.dot(x, tl.trans(weight), acc, input_precision="ieee")


@triton.jit(do_not_specialize=["n_rows"])
def matmul_kernel(
    out_ptr: tl.tensor,  # [n_rows, N]
    x_ptr: tl.tensor,  # [n_rows, K]
    weight_ptr: tl.tensor,  # [N, K]
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    n_rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Neighbouring programs differ in M, so they find the same weights in the cache.
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < n_rows, offs_n < N
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + offs_m * K + offs_k, mask=mask_m & (offs_k < K), other=0.0)
        acc = matmul_step(acc, x, weight_ptr, offs_n, mask_n, offs_k, K)
    out = add_bias(acc, bias_ptr, offs_n, mask_n)
    offs, mask = offs_m * N + offs_n[None, :], mask_m & mask_n[None, :]
    tl.store(out_ptr + offs, add_residual(out, residual_ptr, offs, mask), mask=mask)


def matmul(
    label: Label,
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    tiles: Tiles,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> Launch:
    """out = x @ weight.T + bias + residual."""
    m, (n, k) = x.shape[0], weight.shape
    tile = tiles.matmul_for(m)
    return Launch(
        label,
        matmul_kernel,
        grid=(cdiv(m, tile.m), cdiv(n, tile.n)),
        args=(out, x, weight, bias, residual, m),
        constants={"N": n, "K": k, "BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k},
        family="product",
        bytes=size_of(out, x, weight, bias, residual),
        flops=2 * m * n * k,
        num_warps=tile.warps_for(1),
        num_stages=tile.stages,
    )
