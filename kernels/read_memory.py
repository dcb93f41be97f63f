"""Reads memory and does next to nothing with it. Its speed is the ceiling for every other kernel."""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def read_memory_kernel(
    sums_ptr: tl.tensor, x_ptr: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, BLOCK), dtype=tl.int32)
    for start in range(0, WIDTH, BLOCK):
        total += tl.load(x_ptr + rows[:, None] * WIDTH + start + tl.arange(0, BLOCK)[None, :])
    tl.store(sums_ptr + rows, tl.sum(total, axis=1))  # unused, the loads would be optimised away


def read_memory(label: Label, sums: torch.Tensor, x: torch.Tensor, tiles: Tiles) -> Launch:
    """Sum each row of an int32 matrix whose sizes are multiples of the matrix-vector tile."""
    n_rows, width = x.shape
    rows, block = tiles.matvec_for(width)
    return Launch(
        label,
        read_memory_kernel,
        grid=(n_rows // rows,),
        args=(sums, x),
        constants={"WIDTH": width, "ROWS": rows, "BLOCK": block},
        bytes=size_of(sums, x),
    )
