"""Programs, blocks and masks. The page of the same name explains what this prints."""

import torch
import triton
import triton.language as tl

from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.plain_launch import enable_plain_launches
from streamscope.tutorials.script import run_lesson


@triton.jit
def sign_kernel(out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr, MASKED: tl.constexpr) -> None:
    """Each program writes its own number into its own block."""
    program = tl.program_id(0)
    offs = program * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, program, mask=offs < n if MASKED else None)


def sign(device: torch.device, n_programs: int, *, masked: bool) -> None:
    memory = torch.full((12,), -1, dtype=torch.int32, device=device)
    out, neighbour = memory[:10], memory[10:]
    try:
        sign_kernel[(n_programs,)](out, 10, BLOCK=4, MASKED=masked)
    except KernelFaultError as fault:
        print(f"   {fault}")
    else:
        print(f"   out {out.tolist()}, and the memory after it {neighbour.tolist()}")


def main() -> None:
    device = enable_plain_launches()
    print("1. Three programs, with a mask")
    sign(device, triton.cdiv(10, 4), masked=True)
    print("2. Two programs, with a mask")
    sign(device, 10 // 4, masked=True)
    print("3. Three programs, with no mask")
    sign(device, triton.cdiv(10, 4), masked=False)


if __name__ == "__main__":
    run_lesson(main)
