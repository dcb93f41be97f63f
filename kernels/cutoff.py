"""Top-k and top-p: set the weights of all but the likeliest tokens to zero, with no sorting.

Give each token a rank, a whole number that is smaller for a likelier token. Only the rank of the last token
that is kept is needed, and a radix select finds it one hexadecimal digit at a time. For each digit, every
program tallies its own part of the vocabulary under the 16 values. Programs cannot wait for each other, so it
is the next launch that adds up their tallies and chooses the value. Top-k tallies tokens, and top-p weights.

Each row of a batch has its own limit. With a limit of 0, the row is left as it is.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles, cdiv, next_power_of_2
from streamscope.runtime.launch import Label, Launch, size_of

MOST_PROGRAMS = 128  # each one reads the tallies of all


@triton.jit
def ranks_of(logits_ptr: tl.tensor, ids: tl.tensor, N: tl.constexpr, DIGITS: tl.constexpr) -> tl.tensor:
    """Eight digits come from the logit, and the rest are the id. So a tie goes to the lower id."""
    bits = tl.load(logits_ptr + ids, mask=ids < N, other=0.0).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # a float is a sign and a magnitude
    return ((0x7FFFFFFF - ordered.to(tl.int64)) << 4 * (DIGITS - 8)) + ids


@triton.jit
def choose_digit(
    tallies_ptr: tl.tensor,
    prefixes_ptr: tl.tensor,
    needs_ptr: tl.tensor,
    limit: tl.tensor,
    place: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The digits up to this place, and how much is still needed of the tokens whose ranks begin with them."""
    values, programs = tl.arange(0, 16), tl.arange(0, PROGRAMS)[:, None]
    totals = tl.sum(tl.load(tallies_ptr + (place * PROGRAMS + programs) * 16 + values[None, :]), axis=0)
    prefix = tl.load(prefixes_ptr + place, mask=place > 0, other=0)
    at_first = limit * tl.sum(totals) if BY_WEIGHT else limit
    needed = tl.where(place > 0, tl.load(needs_ptr + place, mask=place > 0, other=0.0), at_first)
    # The last value with any tokens that is reached before there is enough. There is one, despite rounding.
    before = tl.sum(tl.where(values[None, :] < values[:, None], totals[None, :], 0.0), axis=1)
    digit = tl.max(tl.where((totals > 0) & (before < needed), values, 0))
    return prefix * 16 + digit, needed - tl.sum(tl.where(values == digit, before, 0.0))


@triton.jit(do_not_specialize=["place"])
def tally_kernel(
    weights_ptr: tl.tensor,  # [rows, N]
    logits_ptr: tl.tensor,  # [rows, N]
    tallies_ptr: tl.tensor,  # [rows, DIGITS, PROGRAMS, 16]
    prefixes_ptr: tl.tensor,  # [rows, DIGITS]
    needs_ptr: tl.tensor,  # [rows, DIGITS]
    limits_ptr: tl.tensor,  # k, or p: [rows]
    place: tl.tensor,  # of the digit to tally, from the left
    BY_WEIGHT: tl.constexpr,
    N: tl.constexpr,
    DIGITS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, row, values = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, 16)
    limit = tl.load(limits_ptr + row)
    if limit == 0:
        return
    weights_ptr, logits_ptr = weights_ptr + row * N, logits_ptr + row * N
    tallies_ptr += row * DIGITS * PROGRAMS * 16
    prefixes_ptr, needs_ptr = prefixes_ptr + row * DIGITS, needs_ptr + row * DIGITS

    prefix = tl.zeros((), dtype=tl.int64)
    if place > 0:  # every program comes to the same choice, and one keeps it for the next launch
        prefix, needed = choose_digit(
            tallies_ptr, prefixes_ptr, needs_ptr, limit, place - 1, BY_WEIGHT, PROGRAMS
        )
        tl.store(prefixes_ptr + place, prefix, mask=program == 0)
        tl.store(needs_ptr + place, needed, mask=program == 0)

    tally = tl.zeros((16,), dtype=tl.float32)
    for start in range(program * BLOCK, N, PROGRAMS * BLOCK):
        ids = start + tl.arange(0, BLOCK)
        leading = ranks_of(logits_ptr, ids, N, DIGITS) >> 4 * (DIGITS - 1 - place)
        digits = tl.where((ids < N) & (leading >> 4 == prefix), leading & 15, -1).to(tl.int32)
        if tl.max(digits) >= 0:  # after a few digits, most blocks have no token with this prefix
            amounts = tl.load(weights_ptr + ids, mask=ids < N)[None, :] if BY_WEIGHT else 1.0
            tally += tl.sum(tl.where(digits[None, :] == values[:, None], amounts, 0.0), axis=1)
    tl.store(tallies_ptr + (place * PROGRAMS + program) * 16 + values, tally)


@triton.jit
def cutoff_kernel(
    weights_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    prefixes_ptr: tl.tensor,
    needs_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    N: tl.constexpr,
    DIGITS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, place = tl.program_id(1).to(tl.int64), tl.full((), DIGITS - 1, dtype=tl.int32)
    limit = tl.load(limits_ptr + row)
    if limit == 0:
        return
    last_kept, _needed = choose_digit(
        tallies_ptr + row * DIGITS * PROGRAMS * 16, prefixes_ptr + row * DIGITS, needs_ptr + row * DIGITS,
        limit, place, BY_WEIGHT, PROGRAMS,
    )  # fmt: skip
    for start in range(tl.program_id(0) * BLOCK, N, PROGRAMS * BLOCK):
        ids = start + tl.arange(0, BLOCK)
        is_cut = ranks_of(logits_ptr + row * N, ids, N, DIGITS) > last_kept
        tl.store(weights_ptr + row * N + ids, 0.0, mask=(ids < N) & is_cut)


class Search(NamedTuple):
    """What one launch leaves for the next. Each digit has a part of its own, so none is overwritten early."""

    tallies: torch.Tensor
    prefixes: torch.Tensor
    needs: torch.Tensor

    @staticmethod
    def layout(n_rows: int, n_logits: int, tiles: Tiles) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and the dtype of each."""
        n_digits = 8 + cdiv((n_logits - 1).bit_length(), 4)
        n_programs = min(next_power_of_2(cdiv(n_logits, tiles.elementwise)), MOST_PROGRAMS)
        digits = (n_rows, n_digits)
        return [((*digits, n_programs, 16), torch.float32), (digits, torch.int64), (digits, torch.float32)]


def cutoff(
    label: Label,
    weights: torch.Tensor,
    logits: torch.Tensor,
    search: Search,
    limits: torch.Tensor,
    tiles: Tiles,
    *,
    by_weight: bool,
) -> list[Launch]:
    """Keep so many of the likeliest tokens, or the fewest whose share of the weight reaches the limit."""
    (_, n_digits, n_programs, _), (n_rows, n) = search.tallies.shape, logits.shape
    grid, args = (n_programs, n_rows), (weights, logits, *search, limits)
    constants: dict[str, int | float] = {"BY_WEIGHT": by_weight, "N": n, "DIGITS": n_digits}
    constants |= {"PROGRAMS": n_programs, "BLOCK": tiles.elementwise}
    each_digit = label._replace(name=f"{label.name}, a digit")
    return [
        *(
            Launch(each_digit, tally_kernel, grid, (*args, place), constants, bytes=logits.nbytes)
            for place in range(n_digits)
        ),
        Launch(label, cutoff_kernel, grid, args, constants, bytes=size_of(weights, logits)),
    ]
