"""Tiled matmul. The page of the same name explains what this prints."""

from functools import partial

import torch
import triton
import triton.language as tl

from streamscope.runtime.plain_launch import enable_plain_launches
from streamscope.tutorials.conclusions import conclude
from streamscope.tutorials.script import run_lesson
from streamscope.tutorials.timing import best_times

M, N, K = 128, 1024, 1024  # tokens, outputs and inputs


@triton.jit
def matmul_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + offs_m[:, None] * K + offs_k[None, :]
    weight_ptrs = weight_ptr + offs_n[:, None] * K + offs_k[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for _ in range(K // BLOCK_K):
        acc = tl.dot(tl.load(x_ptrs), tl.trans(tl.load(weight_ptrs)), acc)
        x_ptrs += BLOCK_K
        weight_ptrs += BLOCK_K
    tl.store(out_ptr + offs_m[:, None] * N + offs_n[None, :], acc)


def grid(meta: dict[str, int]) -> tuple[int, int]:
    return M // meta["BLOCK_M"], N // meta["BLOCK_N"]


def main() -> None:
    device = enable_plain_launches(checked=False)
    x, weight = (torch.randn(rows, K, device=device).half() for rows in (M, N))
    outs = {height: torch.empty(M, N, device=device) for height in (1, 4, 16, 64)}
    launch = partial(matmul_kernel[grid], N=N, K=K, BLOCK_N=64, BLOCK_K=64)
    times = best_times([partial(launch, out, x, weight, BLOCK_M=height) for height, out in outs.items()])

    expected, flops = x.float() @ weight.float().T, 2 * M * N * K
    print(f"{'BLOCK_M':>7}{'loads of a weight':>19}{'FLOP/byte':>11}{'ms':>8}{'GFLOP/s':>9}{'error':>9}")
    for (height, out), seconds in zip(outs.items(), times, strict=True):
        loaded = weight.nbytes * (M // height) + x.nbytes * (N // 64)
        error = (out - expected).norm() / expected.norm()
        speed = f"{seconds * 1e3:8.2f}{flops / seconds / 1e9:9.1f}"
        print(f"{height:7}{M // height:19}{flops / loaded:11.1f}{speed}{error:9.0e}")
    print()
    conclude({"A high tile is much faster, but not 64 times.": 2 < times[0] / times[-1] < 64})


if __name__ == "__main__":
    run_lesson(main)
