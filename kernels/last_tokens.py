"""Fills in the tokens that the host has not seen yet.

An overlapping loop launches a step before the last one has sampled its tokens. So in place of such an id the
host writes -1 - i, which means "whatever the last step samples in its row i". The stream runs in order, so by
the time that this kernel runs, they are there.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import cdiv
from streamscope.runtime.launch import Label, Launch

_BLOCK = 128


@triton.jit(do_not_specialize=["n_tokens"])
def last_tokens_kernel(
    tokens_ptr: tl.tensor, sampled_ptr: tl.tensor, n_tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(tokens_ptr + offs, mask=offs < n_tokens, other=0)
    sampled = tl.load(sampled_ptr + (-1 - tokens), mask=tokens < 0)
    tl.store(tokens_ptr + offs, sampled, mask=tokens < 0)


def last_tokens(label: Label, tokens: torch.Tensor, sampled: torch.Tensor) -> Launch:
    """tokens[i] = sampled[-1 - tokens[i]], wherever tokens[i] is negative."""
    grid, args = (cdiv(len(tokens), _BLOCK),), (tokens, sampled, len(tokens))
    return Launch(label, last_tokens_kernel, grid, args, {"BLOCK": _BLOCK}, bytes=2 * tokens.nbytes)
