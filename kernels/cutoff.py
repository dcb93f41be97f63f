"""Top-k and top-p: set the weights of all but the likeliest tokens to zero, with no sorting.

Sorting is awkward in a kernel, and only a threshold is needed. So bisect: guess one, add up what lies
above it, and keep the half of the range in which the sum crosses the target. Top-k adds up tokens, and
top-p their weights.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def rank_keys(logits_ptr: tl.tensor, ids: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Whole numbers in the order of the logits. No two are equal: a tie goes to the lower id."""
    bits = tl.load(logits_ptr + ids, mask=ids < N, other=0.0).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # a float is a sign and a magnitude
    return (ordered.to(tl.int64) << 24) - ids


@triton.jit
def tally(
    weights_ptr: tl.tensor, logits_ptr: tl.tensor, threshold: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many tokens reach the threshold, and their weight."""
    counts = tl.zeros((BLOCK,), dtype=tl.int32)
    weights = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, N, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        is_kept = (ids < N) & (rank_keys(logits_ptr, ids, N) >= threshold)
        counts += is_kept.to(tl.int32)
        weights += tl.where(is_kept, tl.load(weights_ptr + ids, mask=ids < N), 0.0)
    return tl.sum(counts), tl.sum(weights)


@triton.jit
def cutoff_kernel(
    weights_ptr: tl.tensor,  # [N]
    logits_ptr: tl.tensor,  # [N]
    limit: tl.tensor,  # k, or p
    BY_WEIGHT: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    high = tl.full((), 1 << 56, dtype=tl.int64)  # larger than any key
    low = -high
    n_low, total = tally(weights_ptr, logits_ptr, low, N, BLOCK)
    n_high = 0
    # The tokens from `low` up are enough, and those from `high` up are not. The search ends one token apart.
    while n_low - n_high > 1:
        middle = (low + high) >> 1
        count, weight = tally(weights_ptr, logits_ptr, middle, N, BLOCK)
        is_enough = (weight >= limit * total if BY_WEIGHT else count >= limit) & (count > 0)
        if is_enough:
            low, n_low = middle, count
        else:
            high, n_high = middle, count

    for start in range(0, N, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(weights_ptr + ids, 0.0, mask=(ids < N) & (rank_keys(logits_ptr, ids, N) < low))


def cutoff(
    label: Label, weights: torch.Tensor, logits: torch.Tensor, limit: float, tiles: Tiles, *, by_weight: bool
) -> Launch:
    """Keep the `limit` likeliest tokens, or the fewest whose share of the weight reaches `limit`."""
    return Launch(
        label,
        cutoff_kernel,
        grid=(1,),
        args=(weights, logits, float(limit)),
        constants={"BY_WEIGHT": by_weight, "N": logits.numel(), "BLOCK": tiles.vocabulary},
        bytes=size_of(weights, weights, logits),
        num_warps=16,
    )
