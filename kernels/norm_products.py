"""The first half of a fused kernel: RMSNorm, and two tiles of a matrix product, in one loop.

The norm needs a row's sum of squares, and programs cannot share one. So every program sums the row again for
itself. For one token that is cheap beside its weights, and saves a launch. For many it costs more than it
saves, so they come here already normed. The weights are quantized if there are scales.
"""

import triton
import triton.language as tl

from streamscope.kernels.epilogue import add_bias
from streamscope.kernels.matmul import matmul_step
from streamscope.kernels.matvec import matvec_step
from streamscope.kernels.quantized_matmul import quantized_matmul_step
from streamscope.kernels.quantized_matvec import quantized_matvec_step
from streamscope.kernels.quantized_weights import GROUP


@triton.jit
def two_products(
    x_ptr: tl.tensor,  # [rows, K]
    norm_ptr: tl.tensor,  # [K], or None if there are several rows
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # [outputs, K]
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    offs_m: tl.tensor,  # [BLOCK_M, 1]
    mask_m: tl.tensor,
    near_n: tl.tensor,  # [BLOCK_N]
    mask_n: tl.tensor,
    APART: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The outputs `near_n` of rmsnorm(x) @ weight.T + bias, and those APART further on."""
    far_n = near_n + APART
    if offs_m.shape[0] == 1:  # known when compiling
        near, far = two_matvecs(
            x_ptr, norm_ptr, eps, weight_ptr, scales_ptr, near_n, far_n, mask_n, K, BITS, BAND, BLOCK_K
        )
    else:
        tl.static_assert(norm_ptr is None, "the norm is fused only for one token")
        near, far = two_matmuls(
            x_ptr, weight_ptr, scales_ptr, offs_m, mask_m, near_n, far_n, mask_n, K, BITS, BAND, BLOCK_K
        )
    return add_bias(near, bias_ptr, near_n, mask_n), add_bias(far, bias_ptr, far_n, mask_n)


@triton.jit
def two_matvecs(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    near_n: tl.tensor,
    far_n: tl.tensor,
    mask_n: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The norm divides the whole row by one number, so that can wait until after the product."""
    if scales_ptr is None:
        near = tl.zeros((near_n.shape[0], BLOCK_K), dtype=tl.float32)
    else:
        near = tl.zeros((BLOCK_K // GROUP, near_n.shape[0]), dtype=tl.float32)
    far, squares = near, tl.zeros((BLOCK_K,), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + offs_k, mask=offs_k < K, other=0.0).to(tl.float32)
        squares += x * x
        x *= tl.load(norm_ptr + offs_k, mask=offs_k < K, other=0.0).to(tl.float32)
        if scales_ptr is None:
            near += matvec_step(x, weight_ptr, near_n, mask_n, offs_k, K)
            far += matvec_step(x, weight_ptr, far_n, mask_n, offs_k, K)
        else:
            near += quantized_matvec_step(x, weight_ptr, scales_ptr, near_n, mask_n, k, K, BITS, BAND)
            far += quantized_matvec_step(x, weight_ptr, scales_ptr, far_n, mask_n, k, K, BITS, BAND)
    ALONG_K: tl.constexpr = 1 if scales_ptr is None else 0
    scale = tl.rsqrt(tl.sum(squares) / K + eps)
    return (tl.sum(near, ALONG_K) * scale)[None, :], (tl.sum(far, ALONG_K) * scale)[None, :]


@triton.jit
def two_matmuls(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offs_m: tl.tensor,
    mask_m: tl.tensor,
    near_n: tl.tensor,
    far_n: tl.tensor,
    mask_n: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    near = tl.zeros((offs_m.shape[0], near_n.shape[0]), dtype=tl.float32)
    far = near
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + offs_m * K + offs_k, mask=mask_m & (offs_k < K), other=0.0)
        if scales_ptr is None:
            near = matmul_step(near, x, weight_ptr, near_n, mask_n, offs_k, K)
            far = matmul_step(far, x, weight_ptr, far_n, mask_n, offs_k, K)
        else:
            near += quantized_matmul_step(x, weight_ptr, scales_ptr, near_n, mask_n, k, K, BITS, BAND)
            far += quantized_matmul_step(x, weight_ptr, scales_ptr, far_n, mask_n, k, K, BITS, BAND)
    return near, far
