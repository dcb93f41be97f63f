"""Exercise: x += delta, for tensors of any size.

Fill in each TODO, then run `streamscope check` on this file. It may have any name.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x_ptr: tl.tensor, delta_ptr: tl.tensor, n_elements: tl.tensor, BLOCK: tl.constexpr) -> None:
    offs = tl.arange(0, BLOCK)  # TODO: as it stands, every program takes the first block
    # TODO: the last block may reach past n_elements
    x = tl.load(x_ptr + offs)
    delta = tl.load(delta_ptr + offs)
    tl.store(x_ptr + offs, x + delta)


def residual_add(x: torch.Tensor, delta: torch.Tensor) -> None:
    """x and delta are [tokens, width], contiguous and fp32."""
    n_elements = x.numel()
    add_kernel[(triton.cdiv(n_elements, 512),)](x, delta, n_elements, BLOCK=512)
