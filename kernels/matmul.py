"""Tiled matrix multiplication, for the many tokens of a prompt.

Each program owns one tile of the result and walks along the shared dimension K. A tile of weights is
loaded once and used for BLOCK_M tokens, so arithmetic sets the speed, not memory. `tl.dot` gets its
operands in the model's dtype, which a GPU's tensor cores need, and accumulates in fp32.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import store_product
from streamscope.kernels.tiles import Tiles
from streamscope.runtime.launch import Label, Launch, size_of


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
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m = offs_m[:, None] < n_rows

    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        mask_k = offs_k < K
        x = tl.load(x_ptr + offs_m[:, None] * K + offs_k, mask=mask_m & mask_k, other=0.0)
        weight = tl.load(
            weight_ptr + offs_n[:, None] * K + offs_k, mask=(offs_n[:, None] < N) & mask_k, other=0.0
        )
        # Without "ieee", a GPU would round fp32 operands to 10 bits of mantissa.
        acc = tl.dot(x, tl.trans(weight), acc, input_precision="ieee")

    offs_out = offs_m[:, None] * N + offs_n[None, :]
    mask_out = mask_m & (offs_n[None, :] < N)
    store_product(acc, out_ptr, bias_ptr, residual_ptr, offs_out, mask_out, offs_n, N)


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
        bytes=size_of(out, x, weight, bias, residual),
        flops=2 * m * n * k,
        num_stages=3,
    )
