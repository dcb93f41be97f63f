"""Puzzle: time each kernel as the device ran it.

Leave out each kernel's first call, which is slow. Queue all the timed calls before you wait for any of them.

`streamscope check` on this file grades it, and `streamscope run` shows what it does. It may have any name.
"""

from collections.abc import Callable
from time import perf_counter

import torch


def time_kernels(kernels: list[Callable[[], object]]) -> list[float]:
    """Milliseconds for each. A call queues that kernel on the current stream, and may be repeated."""
    times = []
    for kernel in kernels:  # TODO
        start = perf_counter()
        kernel()
        times.append(1000 * (perf_counter() - start))
    return times


if __name__ == "__main__":
    small, large = torch.randn(512, 512, device="cuda"), torch.randn(2048, 2048, device="cuda")
    print(time_kernels([lambda: small @ small, lambda: large @ large]))
