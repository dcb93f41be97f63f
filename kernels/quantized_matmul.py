"""`matmul.py` for quantized weights.

A step of the loop takes one group. `tl.dot` gets its integers in the model's dtype, and the scales are
applied to the result, so no weight is rounded a second time.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias, add_residual
from streamscope.kernels.quantized_weights import GROUP, Quantized, load_groups, unpack
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def quantized_matmul_step(
    x: tl.tensor,  # [BLOCK_M, GROUP]
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
) -> tl.tensor:
    """What one group adds to the outputs: [BLOCK_M, BLOCK_N]."""
    words, scales = load_groups(words_ptr, scales_ptr, offs_n, mask_n, k, K, BITS, BAND, GROUP)
    return tl.dot(x, unpack(words, BITS, 1 << BITS - 1, x.dtype), input_precision="ieee") * scales


@triton.jit(do_not_specialize=["n_rows"])
def quantized_matmul_kernel(
    out_ptr: tl.tensor,  # [n_rows, N]
    x_ptr: tl.tensor,  # [n_rows, K]
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    n_rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < n_rows, offs_n < N
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, GROUP):
        offs_k = k + tl.arange(0, GROUP)[None, :]
        x = tl.load(x_ptr + offs_m * K + offs_k, mask=mask_m & (offs_k < K), other=0.0)
        acc += quantized_matmul_step(x, words_ptr, scales_ptr, offs_n, mask_n, k, K, BITS, BAND)
    out = add_bias(acc, bias_ptr, offs_n, mask_n)
    offs, mask = offs_m * N + offs_n[None, :], mask_m & mask_n[None, :]
    tl.store(out_ptr + offs, add_residual(out, residual_ptr, offs, mask), mask=mask)


def quantized_matmul(
    label: Label,
    out: torch.Tensor,
    x: torch.Tensor,
    weight: Quantized,
    tiles: Tiles,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> Launch:
    """out = x @ weight.T + bias + residual."""
    m, (n, k) = x.shape[0], weight.shape
    tile = tiles.matmul_for(m, is_quantized=True)
    return Launch(
        label,
        quantized_matmul_kernel,
        grid=(cdiv(m, tile.m), cdiv(n, tile.n)),
        args=(out, x, weight.words, weight.scales, bias, residual, m),
        constants={"N": n, "K": k, **weight.constants, "BLOCK_M": tile.m, "BLOCK_N": tile.n},
        family="product",
        bytes=size_of(out, x, weight.words, weight.scales, bias, residual),
        flops=2 * m * n * k,
        num_warps=tile.warps_for(2),  # a group's result is a tile of its own
        num_stages=tile.stages,
    )
