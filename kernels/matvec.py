"""Matrix times vector: where nearly all of a generated token's time goes.

With a single token, each weight is read once and used for one multiply-add. Memory sets the speed,
not arithmetic, so there is nothing for `tl.dot` to win. Each program streams through a few rows of
the matrix and keeps a partial sum per column, which it reduces only once, at the end.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias, add_residual
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def matvec_step(
    x: tl.tensor,  # [BLOCK_K], in fp32
    weight_ptr: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]: which rows of the weights
    mask_n: tl.tensor,
    offs_k: tl.tensor,  # [BLOCK_K]: which columns
    K: tl.constexpr,
) -> tl.tensor:
    mask = mask_n[:, None] & (offs_k < K)[None, :]
    weight = tl.load(weight_ptr + offs_n[:, None] * K + offs_k[None, :], mask=mask, other=0.0)
    return weight.to(tl.float32) * x[None, :]


@triton.jit
def matvec_kernel(
    out_ptr: tl.tensor,  # [N]
    x_ptr: tl.tensor,  # [K]
    weight_ptr: tl.tensor,  # [N, K]
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < N
    acc = tl.zeros((BLOCK_N, BLOCK_K), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + offs_k, mask=offs_k < K, other=0.0).to(tl.float32)
        acc += matvec_step(x, weight_ptr, offs_n, mask_n, offs_k, K)
    out = add_bias(tl.sum(acc, axis=1), bias_ptr, offs_n, mask_n)
    tl.store(out_ptr + offs_n, add_residual(out, residual_ptr, offs_n, mask_n), mask=mask_n)


def matvec(
    label: Label,
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    tiles: Tiles,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> Launch:
    """out = x @ weight.T + bias + residual, for one row of x."""
    n, k = weight.shape
    block_n, block_k = tiles.matvec_for(k)
    return Launch(
        label,
        matvec_kernel,
        grid=(cdiv(n, block_n),),
        args=(out, x, weight, bias, residual),
        constants={"N": n, "K": k, "BLOCK_N": block_n, "BLOCK_K": block_k},
        family="product",
        bytes=size_of(out, x, weight, bias, residual),
        flops=2 * n * k,
        num_warps=tiles.matvec_warps,
    )
