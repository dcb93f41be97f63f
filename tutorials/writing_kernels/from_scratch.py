"""A kernel from a blank file. The page of the same name explains what this prints."""

import torch
import triton
import triton.language as tl

from streamscope.runtime.plain_launch import enable_plain_launches
from streamscope.tutorials.script import run_lesson


@triton.jit
def copy_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, row_stride: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < width
    x = tl.load(x_ptr + row * row_stride + offs, mask=mask)
    tl.store(out_ptr + row * width + offs, x, mask=mask)


def copy(x: torch.Tensor, row_stride: int) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    rows, width = x.shape
    grid = (rows, triton.cdiv(width, 2))
    copy_kernel[grid](out, x, row_stride, width, BLOCK=2)
    return out


def main() -> None:
    whole = torch.arange(12, device=enable_plain_launches()).view(2, 6)
    left = whole[:, :3]
    print(f"the whole tensor      {whole.tolist()}")
    print(f"its left half         {left.tolist()}")
    print(f"copied by its width   {copy(left, left.shape[1]).tolist()}")
    print(f"copied by its stride  {copy(left, left.stride(0)).tolist()}")


if __name__ == "__main__":
    run_lesson(main)
