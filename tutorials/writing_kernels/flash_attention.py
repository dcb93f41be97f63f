"""From online softmax to flash attention. The page of the same name explains what this prints."""

import torch
import triton
import triton.language as tl

from streamscope.runtime.plain_launch import enable_plain_launches
from streamscope.tutorials.script import run_lesson

N_KEYS = 1024


@triton.jit
def softmax_sum_kernel(
    out_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    values_ptr: tl.tensor,
    n_keys: tl.tensor,
    BLOCK: tl.constexpr,
    SUBTRACT: tl.constexpr,
    CORRECT: tl.constexpr,
) -> None:
    """softmax(scores) @ values, from one look at each block."""
    maximum = float("-inf") if SUBTRACT else 0.0
    total, acc = 0.0, 0.0
    for start in range(0, n_keys, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        scores, values = tl.load(scores_ptr + offs), tl.load(values_ptr + offs)
        new_maximum = tl.maximum(maximum, tl.max(scores)) if SUBTRACT else maximum
        correction = tl.exp(maximum - new_maximum) if CORRECT else 1.0
        weights = tl.exp(scores - new_maximum)
        total = total * correction + tl.sum(weights)
        acc = acc * correction + tl.sum(weights * values)
        maximum = new_maximum
    tl.store(out_ptr, acc / total)


def show(name: str, results: list[float]) -> None:
    print(f"{name:<28}", *(f"{result:13.4f}" for result in results))


def main() -> None:
    device = enable_plain_launches()
    values = torch.linspace(0, 1, N_KEYS, device=device)
    rising = torch.linspace(0, 10, N_KEYS, device=device)
    cases = {"falling": rising.flip(0), "rising": rising, "rising + 100": rising + 100}
    out = torch.empty(1, device=device)
    launch = softmax_sum_kernel[(1,)]

    print(f"{'scores':<28}", *(f"{name:>13}" for name in cases))
    show("torch, all at once", [float(scores.softmax(0) @ values) for scores in cases.values()])
    for name, subtract, correct in [
        ("plain exp", False, False),
        ("minus the maximum so far", True, False),
        ("and with the correction", True, True),
    ]:
        results = []
        for scores in cases.values():
            launch(out, scores, values, N_KEYS, BLOCK=64, SUBTRACT=subtract, CORRECT=correct)
            results.append(out.item())
        show(name, results)


if __name__ == "__main__":
    run_lesson(main)
