"""Quantized weights: how they lie in memory, and how a kernel takes them out.

Each row of a matrix is cut into groups of 32. A group has one fp16 scale, and each of its weights is a small
integer: weight = scale * integer. A 32-bit word holds four integers of 8 bits, or eight of 4, so a group
takes BITS words. Each is stored with 128 or 8 added, so that none is negative. In 4 bits, the word's four
bytes have the first four integers in their low halves, and the next four in their high halves.

Rows are stored in bands, of as many rows as a program of `quantized_matvec.py` takes. With bands of 3:

    band 0    a0 b0 c0   a1 b1 c1   a2 b2 c2 ...     a1 is word 1 of row a
    band 1    d0 e0 f0   d1 e1 f1   d2 e2 f2 ...

So one wide load gets the same columns of many rows, and each lane of a vector works on its own row.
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
def load_banded(
    ptr: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]: which rows
    mask_n: tl.tensor,
    offs: tl.tensor,  # which of each row's words, or scales
    LENGTH: tl.constexpr,  # how many of those a row has
    BAND: tl.constexpr,
) -> tl.tensor:
    """[len(offs), BLOCK_N]."""
    # A row starts at band * BAND * LENGTH + offs_n % BAND. Written with no `%` and with an unsigned division,
    # a compiler can see that neighbouring rows are neighbours in memory.
    band = (offs_n.to(tl.uint64) // BAND).to(tl.int64)
    firsts = offs_n + band * (BAND * (LENGTH - 1))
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
) -> tuple[tl.tensor, tl.tensor]:
    """The words as [BLOCK_K / PER_WORD, BLOCK_N], and the scales as [BLOCK_K / GROUP, BLOCK_N]."""
    N_GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    PER_WORD: tl.constexpr = 32 // BITS
    offs_word = k // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD)
    offs_group = k // GROUP + tl.arange(0, BLOCK_K // GROUP)
    words = load_banded(words_ptr, offs_n, mask_n, offs_word, N_GROUPS * BITS, BAND)
    scales = load_banded(scales_ptr, offs_n, mask_n, offs_group, N_GROUPS, BAND)
    return words, scales.to(tl.float32)


@triton.jit
def places(BITS: tl.constexpr) -> tl.tensor:
    """The bit at which each integer of a word begins."""
    i = tl.arange(0, 32 // BITS)
    return (i & 3) * 8 + (i >> 2) * 4


@triton.jit
def unpack(words: tl.tensor, BITS: tl.constexpr, LESS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The stored integers less a constant, as [BLOCK_K, BLOCK_N]. Even bf16 holds each of them exactly."""
    integers = ((words[:, None, :] >> places(BITS)[None, :, None]) & (1 << BITS) - 1) - LESS
    return tl.reshape(integers.to(DTYPE), (words.shape[0] * 32 // BITS, words.shape[1]))
