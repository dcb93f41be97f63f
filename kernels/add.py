"""The residual add: x += delta. The smallest kernel, and the one to read first.

A launch starts a grid of programs, all running this one function. Each asks for its own number and
works on its own block of elements. Block sizes are powers of two and the data's size need not be,
so a mask keeps the last program inside the tensor.
"""

import torch
import triton
import triton.language as tl

from streamscope.kernels.tiles import Tiles, cdiv
from streamscope.runtime.launch import Label, Launch, size_of


# `@triton.jit` compiles the function for the device. Triton would also compile it again for a size that
# divides by 16, in the middle of a run; `do_not_specialize` prevents that.
@triton.jit(do_not_specialize=["n_elements"])
def add_kernel(
    x_ptr: tl.tensor,  # a tensor arrives as the address of its first element, with no shape
    delta_ptr: tl.tensor,
    n_elements: tl.tensor,  # so the size comes separately
    BLOCK: tl.constexpr,  # elements for each program. A constexpr is fixed when the kernel is compiled
) -> None:
    # Which program is this: 0, 1, 2...? In 64 bits, so that the product below cannot overflow.
    program = tl.program_id(0).to(tl.int64)
    # The indices of its elements, as one vector. With a BLOCK of 4, program 2 has [8, 9, 10, 11].
    offs = program * BLOCK + tl.arange(0, BLOCK)
    # The last block may reach past the end. With 10 elements, program 2's mask is [True, True, False, False].
    mask = offs < n_elements
    # An address plus a vector is a vector of addresses. `load` reads those whose mask is True.
    x = tl.load(x_ptr + offs, mask=mask)
    delta = tl.load(delta_ptr + offs, mask=mask)
    # One line adds the whole block, in fp32 whatever the tensors hold.
    total = x.to(tl.float32) + delta.to(tl.float32)
    # A kernel returns nothing: it writes its result to memory. Without the mask it would write past the end.
    tl.store(x_ptr + offs, total, mask=mask)


def add(label: Label, x: torch.Tensor, delta: torch.Tensor, tiles: Tiles) -> Launch:
    """x += delta, for two tensors of one shape. This only describes the launch; a stream runs it later."""
    return Launch(
        label,  # its name on the screen
        add_kernel,
        grid=(cdiv(x.numel(), tiles.elementwise),),  # the number of programs: a division, rounded up
        args=(x, delta, x.numel()),  # the kernel's parameters, in order
        constants={"BLOCK": tiles.elementwise},  # the best size differs by device
        bytes=size_of(x, delta, x),  # two reads and a write, from which the screen works out GB/s
        flops=x.numel(),  # one addition for each element
    )
