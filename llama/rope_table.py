"""The angles that RoPE rotates by. They depend on no input, so they are computed once, before any token."""

import math

import torch

from streamscope.llama.loading.config import RopeConfig


def frequencies(rope: RopeConfig, head_dim: int) -> torch.Tensor:
    """Radians per position, for each pair of a head's elements: fast for the first, slow for the last."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    unscaled: torch.Tensor = 1.0 / rope.theta**exponents
    if rope.kind != "llama3":
        return unscaled / rope.factor
    # Llama 3.1 stretches only the pairs that turned few times in the original context, and blends between.
    turns = rope.original_context * unscaled / (2 * math.pi)
    kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    return torch.lerp(unscaled / rope.factor, unscaled, kept)


def rope_table(rope: RopeConfig, head_dim: int, n_positions: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Cosines and sines, each [n_positions, head_dim / 2]."""
    angles = torch.outer(torch.arange(n_positions, dtype=torch.float32), frequencies(rope, head_dim))
    return angles.cos(), angles.sin()
