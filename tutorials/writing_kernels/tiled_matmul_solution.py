"""Solution: out = x @ weight.T, for matrices of any size."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + offs_m[:, None] * k + offs_k[None, :]
    weight_ptrs = weight_ptr + offs_n[:, None] * k + offs_k[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, k, BLOCK_K):
        mask_k = offs_k[None, :] < k - start
        x = tl.load(x_ptrs, mask=(offs_m[:, None] < m) & mask_k, other=0.0)
        weight = tl.load(weight_ptrs, mask=(offs_n[:, None] < n) & mask_k, other=0.0)
        acc = tl.dot(x, tl.trans(weight), acc, input_precision="ieee")
        x_ptrs += BLOCK_K
        weight_ptrs += BLOCK_K
    mask = (offs_m[:, None] < m) & (offs_n[None, :] < n)
    tl.store(out_ptr + offs_m[:, None] * n + offs_n[None, :], acc, mask=mask)


def tiled_matmul(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    """out is [m, n] and fp32. x is [m, k] and weight is [n, k], and they may have 16 bits."""
    (m, k), n = x.shape, len(weight)

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(m, meta["BLOCK_M"]), triton.cdiv(n, meta["BLOCK_N"])

    matmul_kernel[grid](out, x, weight, m, n, k, BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, num_warps=4)
