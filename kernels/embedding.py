"""Embedding lookup: copy the table's row for each id.

The ids are loaded from device memory instead of being passed as arguments. That is what lets one
launch, bound or captured once, serve every token. A load has no bounds check, so the host must check
each id before it enqueues.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def embedding_kernel(
    out_ptr: tl.tensor, table_ptr: tl.tensor, ids_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < WIDTH
    table_row = tl.load(ids_ptr + row).to(tl.int64)  # a large table has offsets past 2**31
    table_row = tl.maximum(table_row, 0)  # a step queued ahead can get argmax's NO_TOKEN
    values = tl.load(table_ptr + table_row * WIDTH + offs, mask=mask)
    tl.store(out_ptr + row * WIDTH + offs, values, mask=mask)


def embedding(
    label: Label, out: torch.Tensor, table: torch.Tensor, ids: torch.Tensor, tiles: Tiles
) -> Launch:
    """out[i] = table[ids[i]]."""
    n_rows, width = out.shape
    return Launch(
        label,
        embedding_kernel,
        grid=(n_rows, cdiv(width, tiles.elementwise)),
        args=(out, table, ids),
        constants={"WIDTH": width, "BLOCK": tiles.elementwise},
        bytes=size_of(out, ids) + out.numel() * table.element_size(),
    )
