"""The start of a matrix product: apply RMSNorm to the input while it is being loaded.

The norm needs a row's sum of squares before it can give any element, and programs cannot share one. So
every program sums the row again for itself. That is cheap beside its weights, and saves a launch.
"""

import triton
import triton.language as tl

from streamscope.kernels.rmsnorm import normalize


@triton.jit
def sum_of_squares(
    x_ptr: tl.tensor,  # [rows, K]
    offs_m: tl.tensor,  # [BLOCK_M, 1]
    mask_m: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    squares = tl.zeros((offs_m.shape[0], BLOCK_K), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + offs_m * K + offs_k, mask=mask_m & (offs_k < K), other=0.0).to(tl.float32)
        squares += x * x
    return tl.sum(squares, axis=1)[:, None]


@triton.jit
def normalize_input(
    x: tl.tensor, norm_ptr: tl.tensor, squares: tl.tensor, eps: tl.tensor, offs_k: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    return normalize(
        x.to(tl.float32), tl.load(norm_ptr + offs_k, mask=offs_k < K, other=0.0), squares, eps, K
    )
