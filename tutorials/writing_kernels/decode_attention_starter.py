"""Exercise: merge what each slice of the keys gave into one result for each head.

Fill in the TODO, then run `streamscope check` on this file. It may have any name.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def merge_kernel(
    out_ptr: tl.tensor,
    acc_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    total_ptr: tl.tensor,
    head_dim: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    slices = head * SPLITS + tl.arange(0, SPLITS)
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < head_dim
    acc = tl.load(acc_ptr + slices[:, None] * head_dim + offs_d[None, :], mask=mask[None, :], other=0.0)
    total = tl.load(total_ptr + slices)
    out = tl.sum(acc, axis=0) / tl.sum(total)  # TODO: each slice took its own maximum off the scores
    tl.store(out_ptr + head * head_dim + offs_d, out, mask=mask)


def merge_attention(
    out: torch.Tensor,  # [heads, head_dim]
    acc: torch.Tensor,  # [heads, splits, head_dim], fp32: the sum of exp(score - maximum) * value
    maximum: torch.Tensor,  # [heads, splits], fp32: the largest score, or -inf for a slice with no keys
    total: torch.Tensor,  # [heads, splits], fp32: the sum of exp(score - maximum)
) -> None:
    heads, splits, head_dim = acc.shape  # splits is a power of two
    block_d = triton.next_power_of_2(head_dim)
    merge_kernel[(heads,)](out, acc, maximum, total, head_dim, SPLITS=splits, BLOCK_D=block_d)
