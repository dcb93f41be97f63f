"""The end of a matrix product: add a bias or a residual while the result is still in registers.

A separate kernel would write the result to memory only to read it back. A `@triton.jit` helper is
inlined into its caller, and a pointer that is None is known when compiling, so an unused branch
costs nothing.
"""

import triton
import triton.language as tl


@triton.jit
def add_bias(acc: tl.tensor, bias_ptr: tl.tensor, offs_n: tl.tensor, mask_n: tl.tensor) -> tl.tensor:
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, mask=mask_n).to(tl.float32)
    return acc


@triton.jit
def add_residual(acc: tl.tensor, residual_ptr: tl.tensor, offs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if residual_ptr is not None:
        acc += tl.load(residual_ptr + offs, mask=mask).to(tl.float32)
    return acc
