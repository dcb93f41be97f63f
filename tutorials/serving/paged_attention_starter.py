"""Exercise: attention over a paged cache, for one token of each sequence.

The kernel below reads the keys as if each sequence began at cell 0, and filled its last block.
Make it follow the block tables.

`streamscope check` on this file grades it. It may have any name.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def paged_kernel(
    out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_starts_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    n_cells: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    offs_d = tl.arange(0, BLOCK_D)
    own = (sequence * tl.num_programs(1) + head) * HEAD_DIM + offs_d
    q = tl.load(q_ptr + own, mask=offs_d < HEAD_DIM, other=0.0).to(tl.float32)
    row = (head // GROUP).to(tl.int64) * n_cells  # the first cell of this head's keys
    length = tl.load(lengths_ptr + sequence)

    acc, maximum, total = tl.zeros((BLOCK_D,), tl.float32), float("-inf"), 0.0
    for i in range(tl.cdiv(length, BLOCK_SIZE)):
        cells = i * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)  # TODO: where does this sequence's block i lie?
        is_key = tl.full((BLOCK_SIZE,), True, tl.int1)  # TODO: its last block may be only partly filled
        offs = (row + cells[:, None]) * HEAD_DIM + offs_d[None, :]
        mask = is_key[:, None] & (offs_d[None, :] < HEAD_DIM)
        keys = tl.load(keys_ptr + offs, mask=mask, other=0.0).to(tl.float32)
        values = tl.load(values_ptr + offs, mask=mask, other=0.0).to(tl.float32)

        scores = tl.where(is_key, tl.sum(keys * q[None, :], axis=1) * HEAD_DIM**-0.5, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores))
        correction, weights = tl.exp(maximum - new_maximum), tl.exp(scores - new_maximum)
        acc = acc * correction + tl.sum(weights[:, None] * values, axis=0)
        maximum, total = new_maximum, total * correction + tl.sum(weights)
    tl.store(out_ptr + own, acc / total, mask=offs_d < HEAD_DIM)


def paged_attention(
    out: torch.Tensor,  # [sequences, heads, head_dim]
    q: torch.Tensor,  # [sequences, heads, head_dim]: the newest token of each
    keys: torch.Tensor,  # [kv_heads, cells, head_dim]. Block b has the cells from b * block_size on
    values: torch.Tensor,
    lengths: torch.Tensor,  # int32: how many keys each sequence has, with the newest token's
    table_starts: torch.Tensor,  # int32: where each sequence's table begins in `block_tables`
    block_tables: torch.Tensor,  # int32: all the tables, one after another
    block_size: int,  # a power of two
) -> None:
    (sequences, heads, head_dim), (kv_heads, n_cells, _) = q.shape, keys.shape
    paged_kernel[(sequences, heads)](
        out, q, keys, values, lengths, table_starts, block_tables, n_cells,
        GROUP=heads // kv_heads, HEAD_DIM=head_dim, BLOCK_SIZE=block_size,
        BLOCK_D=triton.next_power_of_2(head_dim),
    )  # fmt: skip
