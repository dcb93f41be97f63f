"""`embedding.py` for a quantized table: restore the one row that each id names."""

import torch
import triton
import triton.language as tl

from streamscope.kernels.quantized_weights import GROUP, Quantized, load_groups, unpack
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def quantized_embedding_kernel(
    out_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    table_row = tl.load(ids_ptr + row + tl.arange(0, 1))
    is_token = table_row >= 0  # a step queued ahead can get argmax's NO_TOKEN
    words, scales = load_groups(words_ptr, scales_ptr, table_row, is_token, first, WIDTH, BITS, BAND, BLOCK)
    integers = unpack(words, BITS, 1 << BITS - 1, tl.float32)
    values = tl.reshape(tl.reshape(integers, (BLOCK // GROUP, GROUP)) * scales, (BLOCK,))
    offs = first + tl.arange(0, BLOCK)
    tl.store(out_ptr + row * WIDTH + offs, values, mask=offs < WIDTH)


def quantized_embedding(
    label: Label, out: torch.Tensor, table: Quantized, ids: torch.Tensor, tiles: Tiles
) -> Launch:
    """out[i] = table[ids[i]]."""
    n_rows, width = out.shape
    return Launch(
        label,
        quantized_embedding_kernel,
        grid=(n_rows, cdiv(width, tiles.elementwise)),
        args=(out, table.words, table.scales, ids),
        constants={"WIDTH": width, **table.constants, "BLOCK": tiles.elementwise},
        bytes=size_of(out, ids) + n_rows * table.nbytes // (len(table.words) * table.words.shape[2]),
    )
