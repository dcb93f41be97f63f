"""Solution: x += delta, for tensors of any size."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x_ptr: tl.tensor, delta_ptr: tl.tensor, n_elements: tl.tensor, BLOCK: tl.constexpr) -> None:
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < n_elements
    x = tl.load(x_ptr + offs, mask=mask)
    delta = tl.load(delta_ptr + offs, mask=mask)
    tl.store(x_ptr + offs, x + delta, mask=mask)


def residual_add(x: torch.Tensor, delta: torch.Tensor) -> None:
    """x and delta are [tokens, width], contiguous and fp32."""
    n_elements = x.numel()
    add_kernel[(triton.cdiv(n_elements, 512),)](x, delta, n_elements, BLOCK=512)
