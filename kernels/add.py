"""The residual add: x += delta. The smallest kernel, and the one to read first.

A launch starts a grid of programs, all running this one function. Each asks for its own number and
works on its own block of elements. Block sizes are powers of two and the data's size need not be,
so a mask keeps the last program inside the tensor.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles
from streamscope.runtime.launch import Label, Launch, size_of


# Triton would otherwise compile a variant for sizes that divide by 16, in the middle of a run.
@triton.jit(do_not_specialize=["n_elements"])
def add_kernel(x_ptr: tl.tensor, delta_ptr: tl.tensor, n_elements: tl.tensor, BLOCK: tl.constexpr) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < n_elements
    x = tl.load(x_ptr + offs, mask=mask).to(tl.float32)
    delta = tl.load(delta_ptr + offs, mask=mask).to(tl.float32)
    tl.store(x_ptr + offs, x + delta, mask=mask)


def add(label: Label, x: torch.Tensor, delta: torch.Tensor, tiles: Tiles) -> Launch:
    """x += delta, for two tensors of one shape."""
    return Launch(
        label,
        add_kernel,
        grid=(triton.cdiv(x.numel(), tiles.elementwise),),
        args=(x, delta, x.numel()),
        constants={"BLOCK": tiles.elementwise},
        bytes=size_of(x, delta, x),
        flops=x.numel(),
    )
