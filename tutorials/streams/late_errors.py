"""Errors arrive late. The page of the same name explains what this prints."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import torch

from streamscope.analysis.report import report
from streamscope.kernels.add import add
from streamscope.kernels.embedding import embedding
from streamscope.kernels.tiles import TILES
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label
from streamscope.runtime.operations import Operation
from streamscope.runtime.stream import Stream
from streamscope.tutorials.conclusions import conclude
from streamscope.tutorials.lab import Lab
from streamscope.tutorials.script import run_lesson

Kernel = Operation


def wait_at_the_end(stream: Stream, good: Kernel, bad: Kernel) -> Iterator[None]:
    for kernel in [good] * 10 + [bad] + [good] * 30:
        stream.enqueue(kernel)
    stream.synchronize()
    yield


def wait_after_each(stream: Stream, good: Kernel, bad: Kernel) -> Iterator[None]:
    for kernel in [good] * 10 + [bad] + [good] * 30:
        stream.enqueue(kernel)
        stream.synchronize()
    yield


def fail(run: int) -> int | None:
    """Gives the number of launches between the bad one and its error."""
    loop = (wait_at_the_end, wait_after_each)[run]
    lab = Lab(__doc__)
    lab.traces = lab.traces[run:]  # the process before this one has written the first
    device, tiles = lab.device, TILES[lab.device.kind]
    x, rows = device.upload(torch.ones(1 << 24)), device.upload(torch.ones(1, 4))
    far_outside = device.upload(torch.tensor([1 << 50]))
    with lab.recording(with_model=False) as result, suppress(KernelFaultError):
        good = device.bind(add(Label("good"), x, x, tiles))
        bad = device.bind(embedding(Label("bad"), rows, rows, far_outside, tiles))
        device.warm_up([good])
        lab.follow(loop, 1, device.stream(), good, bad)

    recording = result.recording
    fault, ops = report(recording)["fault"], recording.ops_enqueued()
    if fault is None:
        print(f"{loop.__name__}\n   raised nothing\n", flush=True)
        return None
    n_later = len(ops) - 1 - [op.info.name for op in ops].index("bad")
    print(f"{loop.__name__}\n   raised by {fault['reported_by']}, {n_later} launches after the bad one")
    print(f"   {fault['message']}\n", flush=True)
    return n_later


def main() -> None:
    # After a fault CUDA is unusable until the process ends, so each run gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        at_the_end, after_each = pool.map(fail, (0, 1))
    conclude(
        {
            "With one wait at the end, the error comes after later launches.": bool(at_the_end),
            "With a wait after each, it comes right behind the bad one.": after_each == 0,
        }
    )


if __name__ == "__main__":
    run_lesson(main)
