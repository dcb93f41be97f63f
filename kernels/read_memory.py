"""Reads memory and does next to nothing with it. Its speed is the ceiling for every other kernel.

Each program walks along one long row, in address order, which is what memory serves fastest.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def read_memory_kernel(
    sums_ptr: tl.tensor, x_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), dtype=tl.int32)
    for start in range(0, WIDTH, BLOCK):
        total += tl.load(x_ptr + row * WIDTH + start + tl.arange(0, BLOCK))
    tl.store(sums_ptr + row, tl.sum(total))  # unused, the loads would be optimised away


def read_memory(label: Label, sums: torch.Tensor, x: torch.Tensor, tiles: Tiles) -> Launch:
    """Sum each row of an int32 matrix whose width is a power of two."""
    n_rows, width = x.shape
    _, block = tiles.matvec_for(width)
    return Launch(
        label,
        read_memory_kernel,
        grid=(n_rows,),
        args=(sums, x),
        constants={"WIDTH": width, "BLOCK": block},
        bytes=size_of(sums, x),
    )
