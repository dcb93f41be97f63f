"""Greedy sampling: the id of the largest logit, and the lowest id among ties.

With this on the device, 4 bytes go to the host in place of all the logits, and the next token can be
queued before the host has seen this one. One program walks each row of logits. Each lane of its block
keeps the best that it has seen, and the lanes are compared once, at the end.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles
from streamscope.runtime.launch import Label, Launch, size_of

NO_TOKEN = tl.constexpr(-1)  # a kernel cannot raise, so this says that the logits are not finite


@triton.jit
def argmax_kernel(tokens_ptr: tl.tensor, logits_ptr: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    INFINITY: tl.constexpr = float("inf")
    row = tl.program_id(0).to(tl.int64)
    best = tl.full((BLOCK,), -INFINITY, dtype=tl.float32)
    best_ids = tl.zeros((BLOCK,), dtype=tl.int32)
    for start in range(0, N, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + row * N + ids, mask=ids < N, other=-INFINITY)
        # A NaN loses every comparison, so it would not be noticed.
        logits = tl.where(logits == logits, logits, INFINITY)
        best_ids = tl.where(logits > best, ids, best_ids)
        best = tl.maximum(best, logits)
    largest = tl.max(best)
    token = tl.min(tl.where(best == largest, best_ids, N))
    tl.store(tokens_ptr + row, tl.where(tl.abs(largest) < INFINITY, token, NO_TOKEN))


def argmax(label: Label, tokens: torch.Tensor, logits: torch.Tensor, tiles: Tiles) -> Launch:
    """tokens = the id of the largest in each row of fp32 logits."""
    return Launch(
        label,
        argmax_kernel,
        grid=(len(logits),),
        args=(tokens, logits),
        constants={"N": logits.shape[1], "BLOCK": tiles.vocabulary},
        bytes=size_of(tokens, logits),
        num_warps=16,
    )
