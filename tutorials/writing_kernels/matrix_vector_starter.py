"""Exercise: out = weight @ x, for a matrix of any size.

Fill in the TODO, then run `streamscope check` on this file. It may have any name.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def matrix_vector_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_N, BLOCK_K), dtype=tl.float32)
    for start in range(0, k, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        # TODO: n need not be a multiple of BLOCK_N, nor k of BLOCK_K
        weight = tl.load(weight_ptr + rows[:, None] * k + columns[None, :])
        x = tl.load(x_ptr + columns)
        acc += weight.to(tl.float32) * x.to(tl.float32)[None, :]
    tl.store(out_ptr + rows, tl.sum(acc, axis=1))


def matrix_vector(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    """out is [n] and fp32. x is [k] and weight is [n, k], and they may have 16 bits."""
    n, k = weight.shape
    matrix_vector_kernel[(triton.cdiv(n, 4),)](out, x, weight, n, k, BLOCK_N=4, BLOCK_K=64)
