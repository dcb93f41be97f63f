"""RMSNorm: scale each row to a root mean square of one, then by a learned weight.

The mean needs the whole row, and programs cannot talk to each other, so one program takes one row.
`tl.sum` is a reduction: it turns a block into one number. The squares are summed in fp32, since a
value of 300 already overflows fp16 when squared.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import next_power_of_2
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def normalize(
    x: tl.tensor, weight: tl.tensor, sum_of_squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return x * tl.rsqrt(sum_of_squares / WIDTH + eps) * weight.to(tl.float32)


@triton.jit
def rmsnorm_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offs = tl.arange(0, BLOCK)
    mask = offs < WIDTH
    x = tl.load(x_ptr + row * WIDTH + offs, mask=mask, other=0.0).to(tl.float32)  # padding adds nothing
    weight = tl.load(weight_ptr + offs, mask=mask)
    tl.store(out_ptr + row * WIDTH + offs, normalize(x, weight, tl.sum(x * x), eps, WIDTH), mask=mask)


def rmsnorm(label: Label, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> Launch:
    """out = x / sqrt(mean(x²) + eps) * weight, row by row."""
    n_rows, width = x.shape
    return Launch(
        label,
        rmsnorm_kernel,
        grid=(n_rows,),
        args=(out, x, weight, eps),
        constants={"WIDTH": width, "BLOCK": next_power_of_2(width)},
        bytes=size_of(out, x, weight),
        flops=4 * x.numel(),
        num_warps=4 if width <= 2048 else 8,
    )
