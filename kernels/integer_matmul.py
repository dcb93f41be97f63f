"""`quantized_matmul.py` with no floats in the product.

With so few bytes to read, a CPU is limited by arithmetic. It multiplies bytes two to four times as fast as
floats. So a first kernel rounds x too: each group of 32 becomes int8, with a scale. llama.cpp does the same,
and calls that form Q8_1. `tl.dot` then gives a group's exact sum as an int32, and both scales apply to it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias, add_residual
from streamscope.kernels.quantized_weights import GROUP, Quantized, load_groups, unpack
from streamscope.kernels.tiles import MatmulTile, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


class Rounded(NamedTuple):
    """x, about equal to scale * integer. Zeros fill up the last group of a row."""

    integers: torch.Tensor  # int8: [rows, groups * GROUP]
    scales: torch.Tensor  # fp32: [rows, groups]
    sums: torch.Tensor  # of each group's rounded values, in fp32: [rows, groups]

    @classmethod
    def allocate(cls, empty: Callable[..., torch.Tensor], n_rows: int, width: int) -> "Rounded":
        """Flat, so that it can hold any x up to this size."""
        n_groups = n_rows * cdiv(width, GROUP.value)
        scales, sums = (empty((n_groups,), torch.float32) for _ in range(2))
        return cls(empty((n_groups * GROUP.value,), torch.int8), scales, sums)


@triton.jit
def round_kernel(
    integers_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x_ptr: tl.tensor,  # [rows, K]
    K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    N_GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    row = tl.program_id(1).to(tl.int64)
    groups = tl.program_id(0) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    offs = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(x_ptr + row * K + offs, mask=offs < K, other=0.0).to(tl.float32)

    # The largest magnitude becomes 127. A NaN must not get lost, so it goes on in the scale.
    scales = tl.max(tl.abs(x), axis=1) / 127 + tl.sum(x, axis=1) * 0
    scaled = x * (1 / tl.maximum(scales, 1e-30))[:, None]
    rounded = (scaled + tl.where(scaled < 0, -0.5, 0.5)).to(tl.int32)
    tl.store(integers_ptr + row * N_GROUPS * GROUP + offs, rounded, mask=offs < N_GROUPS * GROUP)
    tl.store(scales_ptr + row * N_GROUPS + groups, scales, mask=groups < N_GROUPS)
    tl.store(sums_ptr + row * N_GROUPS + groups, tl.sum(rounded, axis=1) * scales, mask=groups < N_GROUPS)


@triton.jit(do_not_specialize=["n_rows"])
def integer_matmul_kernel(
    out_ptr: tl.tensor,  # [n_rows, N]
    x_ptr: tl.tensor,  # these three are a `Rounded`
    x_scales_ptr: tl.tensor,
    x_sums_ptr: tl.tensor,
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
    N_GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < n_rows, offs_n < N
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for group in range(N_GROUPS):
        at = offs_m * N_GROUPS + group
        x = tl.load(x_ptr + at * GROUP + tl.arange(0, GROUP)[None, :], mask=mask_m, other=0)
        x_scales = tl.load(x_scales_ptr + at, mask=mask_m, other=0.0)
        words, scales = load_groups(
            words_ptr, scales_ptr, offs_n, mask_n, group * GROUP, K, BITS, BAND, GROUP
        )
        if BITS == 8:  # flipping a byte's top bit takes its added 128 away
            products = tl.dot(x, unpack(words ^ -0x7F7F7F80, BITS, 0, tl.int8)) * x_scales
        else:  # these fit an int8 as they are. What their added 8 puts into the sum is taken out afterwards
            excess = 8 * tl.load(x_sums_ptr + at, mask=mask_m, other=0.0)
            products = tl.dot(x, unpack(words, BITS, 0, tl.int8)) * x_scales - excess
        acc += products * scales
    out = add_bias(acc, bias_ptr, offs_n, mask_n)
    offs, mask = offs_m * N + offs_n[None, :], mask_m & mask_n[None, :]
    tl.store(out_ptr + offs, add_residual(out, residual_ptr, offs, mask), mask=mask)


def round_to_bytes(label: Label, rounded: Rounded, x: torch.Tensor) -> Launch:
    (m, k), block_groups = x.shape, 8
    return Launch(
        label,
        round_kernel,
        grid=(cdiv(k, block_groups * GROUP.value), m),
        args=(*rounded, x),
        constants={"K": k, "BLOCK_GROUPS": block_groups},
        bytes=size_of(x) + m * k * 5 // 4,
        flops=4 * m * k,
    )


def integer_matmul(
    label: Label,
    out: torch.Tensor,
    x: Rounded,
    weight: Quantized,
    tile: MatmulTile,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> Launch:
    """out = x @ weight.T + bias + residual."""
    m, (n, k) = len(out), weight.shape
    return Launch(
        label,
        integer_matmul_kernel,
        grid=(cdiv(m, tile.m), cdiv(n, tile.n)),
        args=(out, *x, weight.words, weight.scales, bias, residual, m),
        constants={"N": n, "K": k, **weight.constants, "BLOCK_M": tile.m, "BLOCK_N": tile.n},
        family="product",
        bytes=size_of(out, weight.words, weight.scales, bias, residual) + m * k * 5 // 4,
        flops=2 * m * n * k,
        num_warps=tile.warps_for(2),
        num_stages=tile.stages,
    )
