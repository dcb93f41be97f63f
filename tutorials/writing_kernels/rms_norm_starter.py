"""Exercise: out = x / sqrt(mean(x²) + eps) * weight, row by row.

Fill in the TODO, then run `streamscope check` on this file. It may have any name.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    offs = tl.arange(0, BLOCK)
    mask = offs < width
    x = tl.load(x_ptr + row * width + offs, mask=mask, other=0.0)
    out = x  # TODO: divide by the row's root mean square, and multiply by the weights
    tl.store(out_ptr + row * width + offs, out, mask=mask)


def rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    """out and x are [rows, width], and weight is [width]. x is fp32; the others may have 16 bits."""
    rows, width = x.shape
    rms_norm_kernel[(rows,)](out, x, weight, eps, width, BLOCK=triton.next_power_of_2(width))
