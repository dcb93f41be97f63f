"""A Triton kernel queues like any other operation, on the current stream."""

import torch
import triton
import triton.language as tl


@triton.jit
def square(x_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(out_ptr + offsets, x * x, mask=offsets < n)


x = torch.arange(1_000_000, dtype=torch.float32, device="cuda")
out = torch.empty_like(x)
for _ in range(3):
    square[(triton.cdiv(len(x), 1024),)](x, out, len(x), BLOCK=1024)
    print(out[:4].tolist())
