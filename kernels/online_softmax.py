"""Online softmax: attention over any number of keys, one block at a time.

softmax(scores) @ values seems to need all the scores at once, for their maximum and their sum. It does
not. Keep the maximum so far, and sums of exp(score - maximum). When a new block raises the maximum,
one factor corrects what was summed before. The full matrix of scores never exists.

All our attention kernels are this loop. They differ in which queries and keys a program takes.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import next_power_of_2

SMALLEST_DOT = 16  # `tl.dot` needs at least this much of the dimension that it sums over


@triton.jit
def attend(
    q: tl.tensor,  # [queries, BLOCK_D]
    q_positions: tl.tensor,  # [queries]: a query sees the keys up to its own position
    keys_ptr: tl.tensor,  # [cells, HEAD_DIM]
    values_ptr: tl.tensor,
    start: tl.tensor,  # every query must see the key at `start`
    end: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    block_table_ptr: tl.tensor = None,  # only for a paged cache, whose blocks have BLOCK_SIZE cells
    BLOCK_SIZE: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Per query: the weighted sum of values, the largest score, and the sum of the weights."""
    SCALE: tl.constexpr = HEAD_DIM**-0.5
    offs_d = tl.arange(0, BLOCK_D)
    acc = tl.zeros(q.shape, dtype=tl.float32)
    maximum = tl.full(q_positions.shape, float("-inf"), dtype=tl.float32)
    total = tl.zeros(q_positions.shape, dtype=tl.float32)

    for block_start in range(start, end, BLOCK_KEYS):
        key_positions = block_start + tl.arange(0, BLOCK_KEYS)
        cells = key_positions
        if block_table_ptr is not None:  # this lookup is all that paging costs
            block = tl.load(block_table_ptr + block_start // BLOCK_SIZE)
            cells = block * BLOCK_SIZE + block_start % BLOCK_SIZE + tl.arange(0, BLOCK_KEYS)
        offs = cells[:, None] * HEAD_DIM + offs_d[None, :]
        mask = (key_positions[:, None] < end) & (offs_d[None, :] < HEAD_DIM)

        keys = tl.load(keys_ptr + offs, mask=mask, other=0.0)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * SCALE
        visible = (key_positions[None, :] <= q_positions[:, None]) & (key_positions[None, :] < end)
        scores = tl.where(visible, scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
        correction = tl.exp(maximum - new_maximum)
        weights = tl.exp(scores - new_maximum[:, None])
        maximum = new_maximum

        values = tl.load(values_ptr + offs, mask=mask, other=0.0)
        total = total * correction + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(values.dtype), values, acc * correction[:, None], input_precision="ieee")

    return acc, maximum, total


def padded_head(head_dim: int) -> int:
    """BLOCK_D: the block that holds one head."""
    return max(SMALLEST_DOT, next_power_of_2(head_dim))


def heads_per_block(wanted: int, q: torch.Tensor, max_bytes: int) -> int:
    """How many queries or keys a block takes: fewer when heads are large, to fit shared memory."""
    head_bytes = padded_head(q.shape[-1]) * q.element_size()
    return max(SMALLEST_DOT, min(wanted, max_bytes // head_bytes))
