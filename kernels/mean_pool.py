"""Mean pooling: one embedding for a whole batch, the average of its tokens' rows.

A batch may arrive as several micro-batches. The first starts the sum and the others add to it, with no
lock and no atomics: a stream runs them one after another.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit(do_not_specialize=["n_rows"])
def mean_pool_kernel(
    mean_ptr: tl.tensor,  # [WIDTH]
    x_ptr: tl.tensor,  # [n_rows, WIDTH]
    rows_before_ptr: tl.tensor,
    batch_size_ptr: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < WIDTH
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    for row in range(0, n_rows.to(tl.int64)):
        total += tl.load(x_ptr + row * WIDTH + offs, mask=mask, other=0.0).to(tl.float32)
    mean = total / tl.load(batch_size_ptr)
    if tl.load(rows_before_ptr) > 0:
        mean += tl.load(mean_ptr + offs, mask=mask)
    tl.store(mean_ptr + offs, mean, mask=mask)


def mean_pool(
    label: Label,
    mean: torch.Tensor,
    x: torch.Tensor,
    rows_before: torch.Tensor,
    batch_size: torch.Tensor,
    tiles: Tiles,
) -> Launch:
    """Add x's share to the mean of a batch, of which `rows_before` rows are already in it."""
    n_rows, width = x.shape
    return Launch(
        label,
        mean_pool_kernel,
        grid=(cdiv(width, tiles.elementwise),),
        args=(mean, x, rows_before, batch_size, n_rows),
        constants={"WIDTH": width, "BLOCK": tiles.elementwise},
        bytes=size_of(mean, x),
        flops=x.numel(),
    )
