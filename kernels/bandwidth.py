"""The device's memory bandwidth, measured. A token reads every weight, so this is its speed limit."""

from collections.abc import Callable
from time import perf_counter_ns

import torch
import triton
import triton.language as tl

from streamscope.runtime.device import Device
from streamscope.runtime.launch import Label, Launch, size_of

# Rows of 16 KiB, far more of them than a cache holds; and enough passes to dwarf a launch.
_WIDTH = 4096
_ROWS_AND_PASSES = {"cpu": (1 << 14, 1), "cuda": (1 << 15, 16)}
_BLOCKS = {"cpu": 64, "cuda": 1024}
_TRIES = 6


@triton.jit
def read_memory_kernel(
    sums_ptr: tl.tensor, x_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program walks along one long row, in address order, which is what memory serves fastest."""
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), dtype=tl.int32)
    for start in range(0, WIDTH, BLOCK):
        total += tl.load(x_ptr + row * WIDTH + start + tl.arange(0, BLOCK))
    tl.store(sums_ptr + row, tl.sum(total))  # if nothing used the loads, they would be optimised away


def read_memory(sums: torch.Tensor, x: torch.Tensor, block: int) -> Launch:
    """Sum each row of an int32 matrix, whose width is a multiple of `block`."""
    constants: dict[str, int | float] = {"WIDTH": x.shape[1], "BLOCK": block}
    return Launch(Label("read"), read_memory_kernel, (len(x),), (sums, x), constants, bytes=size_of(sums, x))


def read_bandwidth(device: Device) -> float | None:
    """In GB/s. None where it would mean nothing, or there is no room."""
    measure = bandwidth_meter(device)
    return measure() if measure else None


def bandwidth_meter(device: Device) -> Callable[[], float] | None:
    """A function that gives the GB/s of the moment: the best of a few tries."""
    n_rows, n_passes = _ROWS_AND_PASSES.get(device.kind, (0, 0))
    if not n_rows or device.free_memory() < 8 * n_rows * _WIDTH:
        return None
    x = device.empty((n_rows, _WIDTH), torch.int32)
    device.fill(x, torch.ones(_WIDTH, dtype=torch.int32))  # untouched pages would all be one page of zeros
    sums = device.empty((n_rows,), torch.int32)
    read = device.bind(read_memory(sums, x, _BLOCKS[device.kind]))
    stream = device.stream()

    def nanoseconds() -> int:
        begin = perf_counter_ns()
        stream.enqueue(*[read] * n_passes)
        stream.synchronize()
        return perf_counter_ns() - begin

    return lambda: n_passes * read.info.bytes / min(nanoseconds() for _ in range(_TRIES))
