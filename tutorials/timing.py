"""The lessons' stopwatch."""

from collections.abc import Callable, Sequence
from time import perf_counter

import torch

_ROUNDS = 9


def best_times(jobs: Sequence[Callable[[], object]]) -> list[float]:
    """Each job's least time, in seconds. The least also leaves out the first call, which compiles."""
    rounds = [[_time(job) for job in jobs] for _ in range(_ROUNDS)]  # in turns, to share any noise
    return [min(times) for times in zip(*rounds, strict=True)]


def _time(job: Callable[[], object]) -> float:
    start = perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # a launch returns before its kernel has run
    return perf_counter() - start
