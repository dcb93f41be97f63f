"""Exercise: RMSNorm, the gate and up products and SwiGLU for one token, in one launch.

Fill in each TODO, then run `streamscope check` on this file. It may have any name.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def fused_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    gates = tl.zeros((BLOCK_N, BLOCK_K), dtype=tl.float32)
    for start in range(0, k, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        offs = rows[:, None] * k + columns[None, :]
        mask = (rows[:, None] < width) & (columns[None, :] < k)
        x = tl.load(x_ptr + columns, mask=columns < k, other=0.0)
        # TODO: x has not been through RMSNorm
        gates += tl.load(weight_ptr + offs, mask=mask, other=0.0).to(tl.float32) * x[None, :]
        # TODO: the same product for up, whose weights lie `width` rows further on
    gate = tl.sum(gates, axis=1)
    out = gate  # TODO: silu(gate) * up, where silu(g) = g * sigmoid(g)
    tl.store(out_ptr + rows, out, mask=rows < width)


def fused_swiglu(
    out: torch.Tensor,  # [width]
    x: torch.Tensor,  # [k], fp32
    norm: torch.Tensor,  # [k]: RMSNorm's weights
    eps: float,
    weight: torch.Tensor,  # [2 * width, k]: gate's rows, then up's
) -> None:
    width, k = len(out), len(x)
    fused_kernel[(triton.cdiv(width, 4),)](out, x, norm, eps, weight, width, k, BLOCK_N=4, BLOCK_K=64)
