"""Tile sizes: the one thing about a kernel that differs by device.

A GPU wants enough programs to fill its multiprocessors, and tiles that fit shared memory. A CPU
wants tiles that stay in its first-level cache. The interpreter pays for each program and hardly for
its size, so it wants few and large ones. Every size is a power of two.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

SHORT_BATCH = 64
_VECTORS = torch.backends.cpu.get_cpu_capability()
_HAS_WIDE_VECTORS = _VECTORS == "AVX512"
_IS_AMD = b"AuthenticAMD" in Path("/proc/cpuinfo").read_bytes()
# The partial sums fill half of the vector registers. But Zen 5 reads memory faster one row at a time.
_CPU_MATVEC = (4, 16) if not _HAS_WIDE_VECTORS else (1, 64) if _IS_AMD else (4, 64)


class MatmulTile(NamedTuple):
    m: int  # tokens
    n: int  # outputs
    k: int  # columns per step of the loop
    warps: int = 4
    stages: int = 3

    def warps_for(self, n_tiles: int) -> int:
        """A GPU thread has at most 255 registers, so more results at once need more threads."""
        return max(self.warps, 4 if n_tiles * self.m * self.n <= 8192 else 8)


@dataclass(frozen=True)
class Tiles:
    """How much work one program takes, for each kind of kernel."""

    elementwise: int  # elements per program
    matvec: tuple[int, int]  # weight rows per program, and columns per step of its loop
    quantized_matvec: tuple[int, int]  # the same. Its rows are also a band of the weights
    matmul: MatmulTile
    short_matmul: MatmulTile  # for a batch of at most SHORT_BATCH tokens
    attention_queries: int
    attention_keys: int
    attention_splits: int  # programs that share one head's keys while decoding
    attention_bytes: int  # the most that one block of queries or keys may hold
    vocabulary: int  # logits per step, in the sampling kernels that are a single program
    integer_matmul: MatmulTile | None = None  # without one, quantized weights are multiplied as floats
    few_tokens: int = 0  # up to so many are limited by reading 16-bit weights, as a single one is
    few_matmul: MatmulTile | None = None  # for those: a few rows of weights, from end to end

    # Only a GPU has these. A warp is 32 threads, and a loop of 3 stages loads 2 steps ahead.
    matvec_warps: int = 4
    quantized_matvec_warps: int = 4
    attention_warps: int = 4
    attention_stages: int = 2
    fused_quantized_tokens: int = 128  # the most in a tile. Such a program holds four tiles of results

    def matvec_for(self, n_columns: int) -> tuple[int, int]:
        rows, columns = self.matvec
        return rows, min(columns, next_power_of_2(n_columns))

    def quantized_matvec_for(self, n_columns: int) -> tuple[int, int]:
        rows, columns = self.quantized_matvec
        return rows, min(columns, max(32, next_power_of_2(n_columns)))

    def matmul_for(self, n_tokens: int, *, is_quantized: bool = False) -> MatmulTile:
        if self.few_matmul and n_tokens <= self.few_tokens and not is_quantized:
            return self.few_matmul
        return self.short_matmul if n_tokens <= SHORT_BATCH else self.matmul

    def for_warming_up(self, most_tokens: int) -> list["Tiles"]:
        """Batches differ only in their tile. With each of these in turn, two tokens use all the tiles."""
        longer = [self.short_matmul, self.matmul if most_tokens > SHORT_BATCH else self.short_matmul]
        return [*dict.fromkeys([self, *(replace(self, few_tokens=0, short_matmul=each) for each in longer)])]


def cdiv(size: int, block: int) -> int:
    """How many blocks cover this size. `triton.cdiv` does the same, but takes 30 times as long."""
    return -(-size // block)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


# These fit any GPU, also in fp32: a T4 gives a program only 64 KiB of shared memory.
_ANY_GPU = Tiles(
    elementwise=1024,
    matvec=(2, 1024),  # even 2,048 rows keep 30 KB of loads in flight on each of 132 multiprocessors
    quantized_matvec=(8, 1024),
    matmul=MatmulTile(64, 64, 32),
    short_matmul=MatmulTile(16, 32, 64),
    attention_queries=64,
    attention_keys=64,
    attention_splits=16,
    attention_bytes=8192,
    vocabulary=2048,  # one 16-byte load for each thread; with two, Triton 3.9 spills
)
_WITH_99_KIB = replace(
    _ANY_GPU,
    matmul=MatmulTile(128, 64, 32, stages=4),
    quantized_matvec_warps=8,  # with 4, Triton 3.9 spills, as on sm_120
    fused_quantized_tokens=64,  # with 128, Triton 3.6 spills
)
_WITH_163_KIB = replace(_ANY_GPU, matmul=MatmulTile(128, 64, 64, stages=4))

# `make tune` writes what it finds on a card into that card's entry.
TILES = {
    "cuda": _ANY_GPU,
    "sm_75": replace(_ANY_GPU),
    "sm_80": replace(_WITH_163_KIB),
    "sm_86": replace(_WITH_99_KIB),
    "sm_89": replace(_WITH_99_KIB),
    # At a head size of 128, the other cards spill with attention blocks as large as these two have.
    "sm_90": replace(_WITH_163_KIB, attention_bytes=16384, quantized_matvec=(8, 512)),  # 1,024 spills
    "sm_100": replace(_WITH_163_KIB, attention_bytes=16384),
    "sm_120": replace(_ANY_GPU, quantized_matvec_warps=8),  # it has 99 KiB, but those tiles spill
    "cpu": Tiles(
        elementwise=512,
        matvec=_CPU_MATVEC,
        quantized_matvec=(64, 32),
        matmul=MatmulTile(64, 64, 64),
        short_matmul=MatmulTile(64, 64 if _HAS_WIDE_VECTORS else 32, 64),
        integer_matmul=MatmulTile(64, 64, 32) if _VECTORS.startswith("AVX") else None,
        few_tokens=24 if _HAS_WIDE_VECTORS and _IS_AMD else 16,
        few_matmul=MatmulTile(4, 4 if _HAS_WIDE_VECTORS else 2, 64),  # its sums fill half of the registers
        attention_queries=32,
        attention_keys=64,
        attention_splits=2,
        attention_bytes=32768,
        vocabulary=256,
    ),
    "interpreter": Tiles(
        elementwise=4096,
        matvec=(512, 1024),
        quantized_matvec=(512, 1024),
        matmul=MatmulTile(64, 512, 512),
        short_matmul=MatmulTile(64, 512, 512),
        attention_queries=64,
        attention_keys=128,
        attention_splits=2,
        attention_bytes=1 << 20,
        vocabulary=4096,
    ),
}


def tiles_for(architecture: str, dtype: torch.dtype) -> Tiles:
    """A card's own entry is for 16 bits. A tile of fp32 is twice as large, and gets no tensor cores."""
    if architecture.startswith("sm_") and (architecture not in TILES or dtype == torch.float32):
        return TILES["cuda"]
    return TILES[architecture]
