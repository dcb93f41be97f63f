"""Solution: time each kernel as the device ran it."""

from collections.abc import Callable
from itertools import pairwise

import torch


def time_kernels(kernels: list[Callable[[], object]]) -> list[float]:
    """Milliseconds for each. A call queues that kernel on the current stream, and may be repeated."""
    for kernel in kernels:
        kernel()  # the first call is not timed
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(kernels) + 1)]
    events[0].record()
    for kernel, end in zip(kernels, events[1:], strict=True):
        kernel()
        end.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]


if __name__ == "__main__":
    small, large = torch.randn(512, 512, device="cuda"), torch.randn(2048, 2048, device="cuda")
    print(time_kernels([lambda: small @ small, lambda: large @ large]))
