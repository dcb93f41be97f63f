"""The device's memory bandwidth, measured. A token reads every weight, so this is its speed limit."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import torch

from streamscope.kernels.read_memory import read_memory
from streamscope.kernels.tiles import TILES
from streamscope.runtime.device import Device
from streamscope.runtime.launch import Label

# Rows of 16 KiB, far more of them than a cache holds; and enough passes to dwarf a launch.
_WIDTH = 4096
_ROWS_AND_PASSES = {"cpu": (1 << 14, 1), "cuda": (1 << 15, 16)}
_TRIES = 6


def read_bandwidth(device: Device[Any]) -> float | None:
    """In GB/s. None where it would mean nothing, or there is no room."""
    measure = bandwidth_meter(device)
    return measure() if measure else None


def bandwidth_meter(device: Device[Any]) -> Callable[[], float] | None:
    """A function that gives the GB/s of the moment: the best of a few tries."""
    n_rows, n_passes = _ROWS_AND_PASSES.get(device.kind, (0, 0))
    if not n_rows or device.free_memory() < 8 * n_rows * _WIDTH:
        return None
    x = device.empty((n_rows, _WIDTH), torch.int32)
    device.fill(x, torch.ones(_WIDTH, dtype=torch.int32))  # untouched pages would all be one page of zeros
    sums = device.empty((n_rows,), torch.int32)
    read = device.bind(read_memory(Label("read"), sums, x, TILES[device.kind]))
    stream = device.stream()

    def nanoseconds() -> int:
        begin = perf_counter_ns()
        stream.enqueue(*[read] * n_passes)
        stream.synchronize()
        return perf_counter_ns() - begin

    return lambda: n_passes * read.info.bytes / min(nanoseconds() for _ in range(_TRIES))
