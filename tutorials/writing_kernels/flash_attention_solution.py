"""Solution: causal attention over the cached keys, one block of them at a time."""

import torch
import triton
import triton.language as tl


@triton.jit
def attention_kernel(
    out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    position_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    cells: tl.tensor,
    head_dim: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    rows, offs_d = first + tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)[None, :]
    offs_q = (rows[:, None] * heads + head) * head_dim + offs_d
    mask_q = (rows[:, None] < tokens) & (offs_d < head_dim)
    q = tl.load(q_ptr + offs_q, mask=mask_q, other=0.0)

    position = tl.load(position_ptr)
    end = position + tl.minimum(first + BLOCK, tokens)  # none of these queries sees further
    first_key = head // group * cells + tl.load(first_cell_ptr)

    maximum = tl.full((BLOCK,), float("-inf"), dtype=tl.float32)
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    acc = tl.zeros((BLOCK, BLOCK_D), dtype=tl.float32)
    for start in range(0, end, BLOCK):
        key_positions = start + tl.arange(0, BLOCK)
        offs = (first_key + key_positions[:, None]) * head_dim + offs_d
        mask = (key_positions[:, None] < end) & (offs_d < head_dim)
        keys = tl.load(keys_ptr + offs, mask=mask, other=0.0)
        values = tl.load(values_ptr + offs, mask=mask, other=0.0)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale  # [queries, keys]

        scores = tl.where(key_positions[None, :] <= position + rows[:, None], scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
        correction = tl.exp(maximum - new_maximum)
        weights = tl.exp(scores - new_maximum[:, None])
        total = total * correction + tl.sum(weights, axis=1)
        acc = acc * correction[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        maximum = new_maximum

    tl.store(out_ptr + offs_q, acc / total[:, None], mask=mask_q)


def flash_attention(
    out: torch.Tensor,  # [tokens, heads, head_dim]
    q: torch.Tensor,  # the same
    keys: torch.Tensor,  # [kv_heads, cells, head_dim]: position p is in cell first_cell + p
    values: torch.Tensor,  # the same
    first_cell: torch.Tensor,  # one int32
    position: torch.Tensor,  # one int32: that of the first token
) -> None:
    (tokens, heads, head_dim), (kv_heads, cells, _) = q.shape, keys.shape
    sizes = tokens, heads, heads // kv_heads, cells, head_dim
    block_d = max(16, triton.next_power_of_2(head_dim))  # `tl.dot` sums over at least 16
    attention_kernel[(triton.cdiv(tokens, 32), heads)](
        out, q, keys, values, first_cell, position, *sizes, head_dim**-0.5, BLOCK=32, BLOCK_D=block_d
    )
