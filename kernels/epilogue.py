"""The end of a matrix product: add a bias or a residual while the result is still in registers.

A separate kernel would write the result to memory only to read it back. A `@triton.jit` helper is
inlined into its caller, and a pointer that is None is known when compiling, so an unused branch
costs nothing.
"""

import triton
import triton.language as tl


@triton.jit
def store_product(
    acc: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    offs_out: tl.tensor,
    mask_out: tl.tensor,
    offs_n: tl.tensor,
    N: tl.constexpr,
) -> None:
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, mask=offs_n < N).to(tl.float32)
    if residual_ptr is not None:
        acc += tl.load(residual_ptr + offs_out, mask=mask_out).to(tl.float32)
    tl.store(out_ptr + offs_out, acc, mask=mask_out)
