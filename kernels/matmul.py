"""Tiled matrix multiplication, for the many tokens of a prompt.

Each program owns one tile of the result and walks along the shared dimension K. A tile of weights is
loaded once and used for BLOCK_M tokens, so arithmetic sets the speed, not memory. `tl.dot` gets its
operands in the model's dtype, which a GPU's tensor cores need, and accumulates in fp32.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias, add_residual
from streamscope.kernels.prologue import normalize_input
from streamscope.kernels.tiles import Tiles, warps_for
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def matmul_tile(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    offs_m: tl.tensor,  # [BLOCK_M, 1]: which rows of x
    mask_m: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]: which rows of the weights
    mask_n: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    norm_ptr: tl.tensor = None,  # these three are for fused.py
    squares: tl.tensor = None,
    eps: tl.tensor = None,
) -> tl.tensor:
    acc = tl.zeros((offs_m.shape[0], offs_n.shape[0]), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        mask_k = offs_k < K
        x = tl.load(x_ptr + offs_m * K + offs_k, mask=mask_m & mask_k, other=0.0)
        weight = tl.load(weight_ptr + offs_n[:, None] * K + offs_k, mask=mask_n[:, None] & mask_k, other=0.0)
        if norm_ptr is not None:
            x = normalize_input(x, norm_ptr, squares, eps, offs_k, K).to(weight.dtype)
        # Without "ieee", a GPU would round fp32 operands to 10 bits of mantissa.
        acc = tl.dot(x, tl.trans(weight), acc, input_precision="ieee")
    return acc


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
    out = matmul_tile(x_ptr, weight_ptr, offs_m, mask_m, offs_n, mask_n, K, BLOCK_K)
    out = add_bias(out, bias_ptr, offs_n, mask_n)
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
    block_m, block_n, block_k = tiles.matmul
    return Launch(
        label,
        matmul_kernel,
        grid=(triton.cdiv(m, block_m), triton.cdiv(n, block_n)),
        args=(out, x, weight, bias, residual, m),
        constants={"N": n, "K": k, "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k},
        family="product",
        bytes=size_of(out, x, weight, bias, residual),
        flops=2 * m * n * k,
        num_warps=warps_for(block_m * block_n),
        num_stages=3,
    )
