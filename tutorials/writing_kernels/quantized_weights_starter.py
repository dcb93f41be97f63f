"""Exercise: out = weight @ x, for weights of 8 bits.

Fill in the TODOs, then run `streamscope check` on this file. It may have any name.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def int8_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    BAND: tl.constexpr,
) -> None:
    band, lanes = tl.program_id(0), tl.arange(0, BAND)  # each lane has one row
    acc = tl.zeros((BAND,), dtype=tl.float32)
    for group in range(groups):
        place = band * groups + group
        sums = tl.zeros((BAND,), dtype=tl.float32)
        for i in range(8):
            word = tl.load(words_ptr + (place * 8 + i) * BAND + lanes)
            for j in tl.static_range(4):
                column = group * 32 + i * 4 + j
                x = tl.load(x_ptr + column, mask=column < k, other=0.0).to(tl.float32)
                integers = word  # TODO: take out the integer in byte j
                sums += integers.to(tl.float32) * x
        acc += sums  # TODO: each row has a scale for this group
    rows = band * BAND + lanes
    tl.store(out_ptr + rows, acc, mask=rows < n)


def int8_matrix_vector(
    out: torch.Tensor,  # [n], fp32
    x: torch.Tensor,  # [k]
    words: torch.Tensor,  # [bands, groups * 8, rows of a band], int32: four weights each, lowest byte first
    scales: torch.Tensor,  # [bands, groups, rows of a band], fp16
) -> None:
    """A byte holds its integer plus 128. A weight is that integer times the scale of its group of 32."""
    bands, groups, band = scales.shape
    int8_kernel[(bands,)](out, x, words, scales, len(out), len(x), groups, BAND=band)
