"""Quantized weights: how they lie in memory, and how a kernel takes them out.

Each row of a matrix is cut into groups of 32. A group has one fp16 scale, and each of its weights is a small
signed integer: weight = scale * integer. A 32-bit word holds four integers of 8 bits, or eight of 4.

Rows are stored in bands. In a band, the first words of all its rows come first, then their second words, and
so on. So one wide load gets the same columns of many rows, and each lane of a vector works on its own row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

GROUP = tl.constexpr(32)


class Quantized(NamedTuple):
    """A matrix. Zeros fill up its last group and its last band."""

    words: torch.Tensor  # int32: [bands, groups * bits, rows of a band]
    scales: torch.Tensor  # fp16: [bands, groups, rows of a band]
    shape: tuple[int, int]  # outputs, inputs
    bits: int

    @property
    def constants(self) -> dict[str, int]:
        return {"BITS": self.bits, "BAND": self.words.shape[2]}

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes


Matrix = torch.Tensor | Quantized


@triton.jit
def unpack(words: tl.tensor, place: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Shift an integer up to the top of its word. The shift back down repeats its sign."""
    return (words << (32 - BITS - place * BITS)) >> (32 - BITS)


@triton.jit
def load_banded(
    ptr: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]: which rows
    mask_n: tl.tensor,
    offs: tl.tensor,  # which of each row's words, or scales
    LENGTH: tl.constexpr,  # how many of those a row has
    BAND: tl.constexpr,
) -> tl.tensor:
    """[len(offs), BLOCK_N]."""
    band = (offs_n.to(tl.uint64) // BAND).to(tl.int64)
    firsts = offs_n + band * (BAND * (LENGTH - 1))  # the band's start, plus the row's place in the band
    mask = (offs[:, None] < LENGTH) & mask_n[None, :]
    return tl.load(ptr + firsts[None, :] + offs[:, None] * BAND, mask=mask, other=0)


@triton.jit
def load_groups(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    k: tl.tensor,  # the first column
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,  # even bf16 holds each of the integers exactly
) -> tuple[tl.tensor, tl.tensor]:
    """The integers as [BLOCK_K, BLOCK_N], and their scales as [BLOCK_K / GROUP, BLOCK_N]."""
    N_GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    PER_WORD: tl.constexpr = 32 // BITS
    offs_word = k // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD)
    offs_group = k // GROUP + tl.arange(0, BLOCK_K // GROUP)
    words = load_banded(words_ptr, offs_n, mask_n, offs_word, N_GROUPS * BITS, BAND)
    scales = load_banded(scales_ptr, offs_n, mask_n, offs_group, N_GROUPS, BAND)
    integers = unpack(words[:, None, :], tl.arange(0, PER_WORD)[None, :, None], BITS).to(DTYPE)
    return tl.reshape(integers, (BLOCK_K, offs_n.shape[0])), scales.to(tl.float32)
