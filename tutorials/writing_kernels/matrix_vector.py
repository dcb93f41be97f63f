"""Matrix-vector and the roofline. The page of the same name explains what this prints."""

from functools import partial

import torch
import triton
import triton.language as tl

from streamscope.runtime.plain_launch import enable_plain_launches
from streamscope.tutorials.conclusions import about_equal, conclude
from streamscope.tutorials.script import run_lesson
from streamscope.tutorials.timing import best_times

N, K = 1 << 17, 512  # far more weights than a cache holds


@triton.jit
def matvec_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MULTIPLY: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_N, BLOCK_K), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        weight = tl.load(weight_ptr + rows[:, None] * K + columns[None, :]).to(tl.float32)
        acc += weight * tl.load(x_ptr + columns)[None, :] if MULTIPLY else weight
    tl.store(out_ptr + rows, tl.sum(acc, axis=1))


def main() -> None:
    device = enable_plain_launches(checked=False)
    out, x = torch.empty(N, device=device), torch.randn(K, device=device)
    weight = torch.rand(N, K, device=device)
    runs = [
        ("fp32", weight, True),
        ("fp32, no multiply", weight, False),
        ("bf16", weight.bfloat16(), True),
    ]
    launch = partial(matvec_kernel[(N // 4,)], out, x, K=K, BLOCK_N=4, BLOCK_K=64)
    times = best_times([partial(launch, matrix, MULTIPLY=multiply) for _, matrix, multiply in runs])

    print(f"{'weights':<18}{'MB':>6}{'FLOP/byte':>11}{'ms':>8}{'GB/s':>8}{'GFLOP/s':>9}")
    for (name, matrix, multiply), seconds in zip(runs, times, strict=True):
        size, flops = matrix.nbytes, (2 if multiply else 1) * N * K
        rates = f"{size / seconds / 1e9:8.1f}{flops / seconds / 1e9:9.1f}"
        print(f"{name:<18}{size / 1e6:6.0f}{flops / size:11.2f}{seconds * 1e3:8.2f}{rates}")
    print(f"\nAt that rate, 135 million bf16 weights allow {N * K / times[-1] / 135e6:.0f} tokens/s.\n")
    whole, half_the_arithmetic, half_the_bytes = times
    conclude(
        {
            "Half the arithmetic takes about as long.": about_equal(whole, half_the_arithmetic),
            "Half the bytes take much less time.": half_the_bytes < 0.8 * whole,
        }
    )


if __name__ == "__main__":
    run_lesson(main)
