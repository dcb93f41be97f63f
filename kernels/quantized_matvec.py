"""`matvec.py` for quantized weights. Memory sets a token's speed, so fewer bytes make the wait shorter.

The weights are never restored in memory. A group's integers are multiplied with x as they are, and only their
sum is multiplied with the scale.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias, add_residual
from streamscope.kernels.quantized_weights import GROUP, Quantized, load_groups, places
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def quantized_matvec_step(
    x: tl.tensor,  # [BLOCK_K], in fp32
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
) -> tl.tensor:
    """What each group adds to each output: [BLOCK_K / GROUP, BLOCK_N]."""
    BLOCK_K: tl.constexpr = x.shape[0]
    words, scales = load_groups(words_ptr, scales_ptr, offs_n, mask_n, k, K, BITS, BAND, BLOCK_K)
    # A mask alone leaves an integer at its place in the word, 2^place times too large. So x is made smaller.
    place = places(BITS)
    down = tl.where(place + BITS == 32, place, 0)  # only the last is moved, away from the sign bit
    place -= down
    integers = (words[:, None, :] >> down[None, :, None]) & ((1 << BITS) - 1 << place)[None, :, None]
    smaller_x = tl.reshape(x, (words.shape[0], 32 // BITS)) * (1 / (1 << place))[None, :]
    products = integers.to(tl.float32) * smaller_x[:, :, None]
    sums = tl.sum(tl.reshape(products, (BLOCK_K // GROUP, GROUP, offs_n.shape[0])), axis=1)
    # What the added 128 or 8 has put into those sums is the same for every row.
    excess = tl.sum(tl.reshape(x, (BLOCK_K // GROUP, GROUP)), axis=1) * (1 << BITS - 1)
    return (sums - excess[:, None]) * scales


@triton.jit
def quantized_matvec_kernel(
    out_ptr: tl.tensor,  # [N]
    x_ptr: tl.tensor,  # [K]
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < N
    acc = tl.zeros((BLOCK_K // GROUP, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + offs_k, mask=offs_k < K, other=0.0).to(tl.float32)
        acc += quantized_matvec_step(x, words_ptr, scales_ptr, offs_n, mask_n, k, K, BITS, BAND)
    out = add_bias(tl.sum(acc, axis=0), bias_ptr, offs_n, mask_n)
    tl.store(out_ptr + offs_n, add_residual(out, residual_ptr, offs_n, mask_n), mask=mask_n)


def quantized_matvec(
    label: Label,
    out: torch.Tensor,
    x: torch.Tensor,
    weight: Quantized,
    tiles: Tiles,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> Launch:
    """out = x @ weight.T + bias + residual, for one row of x."""
    n, k = weight.shape
    block_n, block_k = tiles.quantized_matvec_for(k)
    return Launch(
        label,
        quantized_matvec_kernel,
        grid=(cdiv(n, block_n),),
        args=(out, x, weight.words, weight.scales, bias, residual),
        constants={"N": n, "K": k, **weight.constants, "BLOCK_N": block_n, "BLOCK_K": block_k},
        family="product",
        bytes=size_of(out, x, weight.words, weight.scales, bias, residual),
        flops=2 * n * k,
        num_warps=tiles.quantized_matvec_warps,
    )
