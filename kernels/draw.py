"""Sampling with a temperature: give each token a weight, and draw one.

Lay the weights end to end, pick a random point on that line, and take the token under it. The random
number is a function of the seed and of the position, which is in device memory. So there is no state to
keep, a replayed graph draws afresh, and a step that is thrown away uses nothing up.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.argmax import NO_TOKEN
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def weigh_kernel(
    weights_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    best_ptr: tl.tensor,  # the id of the largest logit
    temperature: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    largest = tl.load(logits_ptr + tl.maximum(tl.load(best_ptr), 0))  # subtracted so that exp cannot overflow
    logits = tl.load(logits_ptr + ids, mask=ids < N)
    tl.store(weights_ptr + ids, tl.exp((logits - largest) / temperature), mask=ids < N)


@triton.jit(do_not_specialize=["seed", "n_tokens"])
def draw_kernel(
    token_ptr: tl.tensor,  # the result; before this kernel it holds the likeliest token
    weights_ptr: tl.tensor,
    position_ptr: tl.tensor,
    n_tokens: tl.tensor,
    seed: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    totals = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, N, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        totals += tl.load(weights_ptr + ids, mask=ids < N, other=0.0)
    point = tl.rand(seed, tl.load(position_ptr) + n_tokens) * tl.sum(totals)

    # The last token with any weight that starts at or before the point. There is one, despite rounding.
    best = tl.load(token_ptr)
    token = 0
    for start in range(0, N, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        weights = tl.load(weights_ptr + ids, mask=ids < N, other=0.0)
        is_reached = (weights > 0) & (tl.cumsum(weights, axis=0) - weights <= point)
        token = tl.maximum(token, tl.max(tl.where(is_reached, ids, 0)))
        point -= tl.sum(weights)
    tl.store(token_ptr, token, mask=best != NO_TOKEN)


def weigh(
    label: Label,
    weights: torch.Tensor,
    logits: torch.Tensor,
    best: torch.Tensor,
    temperature: float,
    tiles: Tiles,
) -> Launch:
    """weights = softmax(logits / temperature), not yet divided by their sum."""
    return Launch(
        label,
        weigh_kernel,
        grid=(cdiv(logits.numel(), tiles.elementwise),),
        args=(weights, logits, best, min(max(float(temperature), 1e-30), 1e30)),  # within fp32's range
        constants={"N": logits.numel(), "BLOCK": tiles.elementwise},
        bytes=size_of(weights, logits),
        flops=3 * logits.numel(),
    )


def draw(
    label: Label,
    token: torch.Tensor,
    weights: torch.Tensor,
    position: torch.Tensor,
    n_tokens: int,
    seed: int,
    tiles: Tiles,
) -> Launch:
    """Draw the token that follows a batch of `n_tokens` at `position`, in proportion to the weights."""
    return Launch(
        label,
        draw_kernel,
        grid=(1,),
        args=(token, weights, position, n_tokens, seed),
        constants={"N": weights.numel(), "BLOCK": tiles.vocabulary},
        bytes=size_of(token, weights),
        flops=2 * weights.numel(),
        num_warps=16,
    )
