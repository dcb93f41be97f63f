"""Sampling with a temperature: give each token a weight, and draw one.

Lay the weights end to end, pick a random point on that line, and take the token under it. The random
number is a function of the seed and of the position, which are in device memory. So there is no state to
keep, a replayed graph draws afresh, and a step that is thrown away uses nothing up.

Each row of a batch has its own settings. One with a temperature of 0 keeps its likeliest token.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.argmax import NO_TOKEN
from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def weigh_kernel(
    weights_ptr: tl.tensor,  # [rows, N]
    logits_ptr: tl.tensor,
    best_ptr: tl.tensor,  # the id of each row's largest logit
    temperatures_ptr: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ids, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    temperature = tl.load(temperatures_ptr + row)
    if temperature > 0:
        # The largest is subtracted so that exp cannot overflow.
        largest = tl.load(logits_ptr + row * N + tl.maximum(tl.load(best_ptr + row), 0))
        logits = tl.load(logits_ptr + row * N + ids, mask=ids < N)
        tl.store(weights_ptr + row * N + ids, tl.exp((logits - largest) / temperature), mask=ids < N)


@triton.jit(do_not_specialize_on_alignment=["draws_ptr"])
def draw_kernel(
    tokens_ptr: tl.tensor,  # the result; before this kernel it holds the likeliest tokens
    weights_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    draws_ptr: tl.tensor,  # which of its seed's random numbers each row takes
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if (tl.load(temperatures_ptr + row) > 0) & (tl.load(tokens_ptr + row) != NO_TOKEN):
        totals = tl.zeros((BLOCK,), dtype=tl.float32)
        for start in range(0, N, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            totals += tl.load(weights_ptr + row * N + ids, mask=ids < N, other=0.0)
        point = tl.rand(tl.load(seeds_ptr + row), tl.load(draws_ptr + row)) * tl.sum(totals)

        # The last token with any weight that starts at or before the point. There is one, despite rounding.
        token = 0
        for start in range(0, N, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            weights = tl.load(weights_ptr + row * N + ids, mask=ids < N, other=0.0)
            is_reached = (weights > 0) & (tl.cumsum(weights, axis=0) - weights <= point)
            token = tl.maximum(token, tl.max(tl.where(is_reached, ids, 0)))
            point -= tl.sum(weights)
        tl.store(tokens_ptr + row, token)


def weigh(
    label: Label,
    weights: torch.Tensor,
    logits: torch.Tensor,
    best: torch.Tensor,
    temperatures: torch.Tensor,
    tiles: Tiles,
) -> Launch:
    """weights = softmax(logits / temperature), not yet divided by their sum."""
    n_rows, n = logits.shape
    return Launch(
        label,
        weigh_kernel,
        grid=(cdiv(n, tiles.elementwise), n_rows),
        args=(weights, logits, best, temperatures),
        constants={"N": n, "BLOCK": tiles.elementwise},
        bytes=size_of(weights, logits),
        flops=3 * logits.numel(),
    )


def draw(
    label: Label,
    tokens: torch.Tensor,
    weights: torch.Tensor,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    draws: torch.Tensor,
    tiles: Tiles,
) -> Launch:
    """Draw a token for each row, in proportion to its weights."""
    return Launch(
        label,
        draw_kernel,
        grid=(len(weights),),
        args=(tokens, weights, temperatures, seeds, draws),
        constants={"N": weights.shape[1], "BLOCK": tiles.vocabulary},
        bytes=size_of(tokens, weights),
        flops=2 * weights.numel(),
        num_warps=16,
    )
