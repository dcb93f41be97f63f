"""Reductions. The page of the same name explains what this prints."""

import torch
import triton
import triton.language as tl

from streamscope.runtime.plain_launch import enable_plain_launches
from streamscope.tutorials.script import run_lesson

WIDTH = 576


@triton.jit
def rms_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PADDING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """One program finds one row's root mean square."""
    row = tl.program_id(0)
    offs = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * width + offs, mask=offs < width, other=PADDING).to(DTYPE)
    tl.store(out_ptr + row, tl.sqrt(tl.sum(x * x).to(tl.float32) / width))


def main() -> None:
    device = enable_plain_launches()
    x = torch.tensor([[0.5], [2.0], [20.0]], dtype=torch.float16, device=device).repeat(1, WIDTH)
    out = torch.empty(len(x), device=device)
    print(f"{'every element of the row is':<32}", *(f"{value:8.3f}" for value in x[:, 0].tolist()))
    for padding, dtype in [(0.0, tl.float32), (1.0, tl.float32), (0.0, tl.float16)]:
        rms_kernel[(len(x),)](out, x, WIDTH, BLOCK=1024, PADDING=padding, DTYPE=dtype)
        how = f"padded with {padding:g}, summed in {dtype}"
        print(f"{how:<32}", *(f"{rms:8.3f}" for rms in out.tolist()))


if __name__ == "__main__":
    run_lesson(main)
