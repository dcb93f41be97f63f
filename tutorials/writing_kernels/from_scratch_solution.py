"""Solution: out = gate * sigmoid(gate) * up, with a grid of rows by blocks."""

import torch
import triton
import triton.language as tl


@triton.jit
def swiglu_kernel(out_ptr: tl.tensor, gate_up_ptr: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < width
    gate = tl.load(gate_up_ptr + row * 2 * width + offs, mask=mask)
    up = tl.load(gate_up_ptr + row * 2 * width + width + offs, mask=mask)
    tl.store(out_ptr + row * width + offs, gate * tl.sigmoid(gate) * up, mask=mask)


def swiglu_from_scratch(
    out: torch.Tensor,  # [rows, width], which may have 16 bits
    gate_up: torch.Tensor,  # [rows, 2 * width], fp32: in each row a gate, and then an up
) -> None:
    rows, width = out.shape
    swiglu_kernel[(rows, triton.cdiv(width, 512))](out, gate_up, width, BLOCK=512)
