"""SwiGLU, the feed-forward block's activation: silu(gate) * up.

One matrix product gives both halves side by side. The gate, through silu(g) = g * sigmoid(g), decides
how much of each `up` value passes. In torch this takes two kernels and a temporary; here each value
is read once and written once.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def swiglu_kernel(
    out_ptr: tl.tensor,  # [rows, WIDTH]
    gate_up_ptr: tl.tensor,  # [rows, 2 * WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < WIDTH
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + offs, mask=mask).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * WIDTH + WIDTH + offs, mask=mask).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + offs, gated(gate, up), mask=mask)


def swiglu(label: Label, out: torch.Tensor, gate_up: torch.Tensor, tiles: Tiles) -> Launch:
    """out = silu(gate) * up, where each row of gate_up is a gate and then an up."""
    n_rows, width = out.shape
    return Launch(
        label,
        swiglu_kernel,
        grid=(n_rows, cdiv(width, tiles.elementwise)),
        args=(out, gate_up),
        constants={"WIDTH": width, "BLOCK": tiles.elementwise},
        bytes=size_of(out, gate_up),
        flops=5 * out.numel(),
    )
