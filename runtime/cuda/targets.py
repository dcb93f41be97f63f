"""GPU generations. Each is named by its compute capability: 8.6 is written 86, or sm_86."""

import re
from typing import NamedTuple

import torch

FIRST_SUPPORTED = 80  # by Triton, officially. It is also the first with bfloat16 arithmetic.


class Target(NamedTuple):
    cards: str
    shared_limit: int  # bytes of shared memory that one program may have


TARGETS = {
    75: Target("T4, RTX 20", 64 << 10),
    80: Target("A100", 163 << 10),
    86: Target("A10, RTX 30", 99 << 10),
    89: Target("L4, RTX 40", 99 << 10),
    90: Target("H100, H200", 227 << 10),
    100: Target("B200", 227 << 10),
    120: Target("RTX 50", 99 << 10),
}


def parse_target(text: str) -> int:
    """sm_86, or 8.6 as nvidia-smi writes it."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", text.lower())
    if match and (capability := int(match[1] + match[2])) in TARGETS:
        return capability
    known = ", ".join(f"sm_{each} ({target.cards})" for each, target in TARGETS.items())
    raise ValueError(f"unknown target {text!r}: use {known}")


def dtype_for(capability: int, checkpoint: torch.dtype) -> torch.dtype:
    """What `auto` means: the checkpoint's dtype, unless the GPU could only emulate it."""
    return torch.float16 if checkpoint == torch.bfloat16 and capability < FIRST_SUPPORTED else checkpoint


def caveat(capability: int) -> str:
    """What the owner of such a GPU should know, if anything."""
    if capability >= FIRST_SUPPORTED:
        return ""
    return (
        f"Triton does not officially support sm_{capability}: it starts at sm_{FIRST_SUPPORTED}. "
        "bfloat16 checkpoints run in float16, and prompts get no tensor cores."
    )
