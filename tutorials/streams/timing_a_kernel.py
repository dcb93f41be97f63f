"""Timing a kernel. The page of the same name explains what this prints."""

import tempfile
from collections.abc import Iterator
from os import environ
from statistics import median
from time import perf_counter_ns

import torch

from streamscope.kernels.add import add
from streamscope.kernels.tiles import TILES
from streamscope.runtime.launch import Label
from streamscope.runtime.operations import Operation
from streamscope.runtime.stream import Stream
from streamscope.tutorials.conclusions import Claims, about_equal, conclude
from streamscope.tutorials.lab import Lab, table
from streamscope.tutorials.script import run_lesson

SIZE = 1 << 25
REPEATS = 9


def bare_clock(stream: Stream, kernel: Operation, times: list[int]) -> Iterator[None]:
    while True:
        start = perf_counter_ns()
        stream.enqueue(kernel)
        times.append(perf_counter_ns() - start)
        stream.synchronize()
        yield


def clock_with_a_wait(stream: Stream, kernel: Operation, times: list[int]) -> Iterator[None]:
    while True:
        start = perf_counter_ns()
        stream.enqueue(kernel)
        stream.synchronize()
        times.append(perf_counter_ns() - start)
        yield


def main() -> None:
    with tempfile.TemporaryDirectory() as empty_cache:
        environ.update(STREAMSCOPE_CACHE=empty_cache, TRITON_CACHE_DIR=empty_cache)  # as on a first run
        measure(Lab(__doc__))


def measure(lab: Lab) -> None:
    device = lab.device
    x, delta = (device.upload(torch.ones(SIZE)) for _ in range(2))
    launch = add(Label("add"), x, delta, TILES[device.kind])
    stream = device.stream()
    calls: list[int] = []
    for _ in range(3):
        start = perf_counter_ns()
        stream.enqueue(device.bind(launch))
        stream.synchronize()
        calls.append(perf_counter_ns() - start)

    rows: list[tuple[str, float]] = []
    for loop in (bare_clock, clock_with_a_wait):
        times: list[int] = []
        with lab.recording(with_model=False) as result:
            lab.follow(loop, REPEATS, device.stream(), device.bind(launch), times)
        rows.append((loop.__name__.replace("_", " "), median(times)))
    rows.append(("the device's own stamps", median(op.duration for op in result.recording.ops_enqueued())))

    bandwidth = result.recording.info and result.recording.info.bandwidth
    print(f"1. One kernel, three clocks. Reading this memory runs at {bandwidth or 0:.0f} GB/s\n")
    table(
        ("", "time", "would mean"),
        *((name, t, f"{launch.bytes / t:,.0f} GB/s") for name, t in rows),
    )
    print("2. The first call\n")
    table(*zip(["first", "second", "third"], calls, strict=True))
    (_, bare), (_, with_a_wait), (_, stamped) = rows
    conclude(claims(bare, with_a_wait, stamped, calls[0], calls[1]))


def claims(bare: float, with_a_wait: float, stamped: float, first: float, second: float) -> Claims:
    return {
        "The bare clock misses nearly all of the kernel.": bare < stamped / 5,
        "The clock with a wait nearly agrees with the device.": about_equal(with_a_wait, stamped),
        "The first call is much slower than the second.": first > 2 * second,
    }


if __name__ == "__main__":
    run_lesson(main)
