"""What we assume of a GPU and have not found in CUDA's sources or documents, each put to the hardware.

A finding can fail only if the cuda device depends on it. The rest are figures.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from time import monotonic_ns

import torch
import triton
import triton.language as tl
from gpu_measures import Finding, Setting
from triton.language.extra.cuda import globaltimer

from streamscope.common.units import duration
from streamscope.kernels.add import add
from streamscope.kernels.tiles import TILES
from streamscope.runtime.cuda.clock import Anchor, timing_event
from streamscope.runtime.cuda.graphs import Launcher, MarkedCapture, capture, marks_work
from streamscope.runtime.launch import Label, Launch

_HOLD_CYCLES = 1_000_000_000  # about half a second
_BLOCKED_NS = 100_000_000
_DEEPEST_QUEUE = 8192
_N_IN_GRAPH = 300  # about a token's
_N_STREAMS = 32  # all that torch has
_DRIFT_S = 2
_N_STAMPS = 4096
_SPIN_NS = 100_000_000


@contextmanager
def _on_a_stream(setting: Setting) -> Iterator[tuple[torch.cuda.Stream, Launcher]]:
    """A current stream, and a call that launches a tiny kernel on it."""
    device = setting.open()
    x = device.upload(torch.zeros(4))
    device.warm_up([kernel := device.bind(add(Label("tiny"), x, x, TILES["cuda"]))])
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1)  # loads its code
        stream.synchronize()
        yield stream, kernel.executable
        stream.synchronize()


def _host_time(call: Callable[[], object]) -> int:
    begin = monotonic_ns()
    call()
    return monotonic_ns() - begin


def _device_time(call: Launcher) -> float:
    start, end = timing_event(), timing_event()
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e6


def cost_of_calls(setting: Setting) -> Iterator[Finding]:
    with _on_a_stream(setting) as (stream, launch):
        event = timing_event()
        calls = {
            "a launch": launch,
            "recording an event": lambda: event.record(stream),
            "a query": event.query,
        }
        for name, call in calls.items():
            yield Finding(f"{name} costs the host {duration(median(_host_time(call) for _ in range(200)))}")


def queries_from_another_thread(setting: Setting) -> Iterator[Finding]:
    with _on_a_stream(setting) as (stream, launch):
        torch.cuda._sleep(_HOLD_CYCLES)
        (event := torch.cuda.Event()).record()
        answers: set[bool] = set()

        def poll() -> None:
            give_up = time.monotonic() + 10
            while True not in answers and time.monotonic() < give_up:
                answers.add(event.query())
                time.sleep(0.001)

        (thread := threading.Thread(target=poll)).start()
        capture([launch] * _N_IN_GRAPH, torch.cuda.Stream())
        stream.synchronize()
        thread.join()
    yield Finding(
        "another thread sees an event pending, then complete, beside a capture", answers == {False, True}
    )


def what_a_pair_of_events_includes(setting: Setting) -> Iterator[Finding]:
    with _on_a_stream(setting) as (_, launch):
        idle = median(_device_time(launch) for _ in range(50))
        busy = []
        for _ in range(20):
            torch.cuda._sleep(_HOLD_CYCLES // 200)
            busy.append(_device_time(launch))
    yield Finding(f"a tiny kernel takes {duration(idle)} on an idle stream, else {duration(median(busy))}")


def alignment_of_the_clocks(setting: Setting) -> Iterator[Finding]:
    def anchor() -> Anchor:
        return min((Anchor.take(clock_stream) for _ in range(10)), key=lambda each: each.error)

    with _on_a_stream(setting):
        clock_stream = torch.cuda.Stream(priority=-1)
        first = anchor()
        torch.cuda._sleep(_HOLD_CYCLES)
        beside_work = anchor()
        time.sleep(_DRIFT_S)
        middle = anchor().with_rate_since(first)
        time.sleep(_DRIFT_S)
        last = anchor()
    yield Finding(
        f"an anchor is good to {duration(first.error)}, or {duration(beside_work.error)} beside work"
    )
    miss, allowed = abs(middle.time_of(last.event) - last.time), middle.error_at(last.time) + last.error
    yield Finding(f"the clocks drift by {1e6 * (1 / middle.rate - 1):+.1f} in a million")
    yield Finding(
        f"at that rate, {_DRIFT_S} s later they are {duration(miss)} apart; we expect {duration(allowed)}"
    )


def streams_that_share_a_hardware_queue(setting: Setting) -> Iterator[Finding]:
    """A GPU has fewer queues than torch has streams. In a shared one, a launch that waits holds up both."""
    with _on_a_stream(setting) as (_, launch):
        clock_stream, n_waits = torch.cuda.Stream(priority=-1), 0
        for _ in range(_N_STREAMS):
            with torch.cuda.stream(busy := torch.cuda.Stream()):
                torch.cuda._sleep(_HOLD_CYCLES // 10)
                launch()
            Anchor.take(clock_stream)
            n_waits += busy.query()
            busy.synchronize()
    yield Finding(f"taking an anchor waited for the work of {n_waits} streams in {_N_STREAMS}", n_waits == 0)


def depth_of_the_queue(setting: Setting) -> Iterator[Finding]:
    with _on_a_stream(setting) as (stream, launch):
        event = timing_event()
        for name, call in {"launches": launch, "timed events": lambda: event.record(stream)}.items():
            torch.cuda._sleep(2 * _HOLD_CYCLES)
            depth = next((n for n in range(_DEEPEST_QUEUE) if _host_time(call) > _BLOCKED_NS), None)
            stream.synchronize()
            yield Finding(
                f"{_DEEPEST_QUEUE} {name} did not block"
                if depth is None
                else f"the host blocks after {depth} {name}"
            )


def events_inside_a_graph(setting: Setting) -> Iterator[Finding]:
    with _on_a_stream(setting) as (stream, launch):
        if not marks_work(launch, stream):
            yield Finding("events inside a graph do not work, so graphs are timed per layer")
            return
        plain, marked = capture([launch] * _N_IN_GRAPH, stream), MarkedCapture([launch] * _N_IN_GRAPH, stream)
        without, with_them = (median(_device_time(g.replay) for _ in range(9)) for g in (plain, marked.graph))
        yield Finding(f"a tiny kernel in a graph takes {duration(without / _N_IN_GRAPH)}")
        yield Finding(f"with an event after each, {duration(with_them / _N_IN_GRAPH)}")
        torch.cuda._sleep(_HOLD_CYCLES // 5)
        marked.graph.replay()
        reads_as = "complete, from the replay before" if marked.marks[-1].query() else "pending"
        yield Finding(f"just after a replay is enqueued, its last event reads as {reads_as}")


@triton.jit  # type: ignore[untyped-decorator]
def stamps_kernel(stamps_ptr: tl.tensor, N: tl.constexpr) -> None:
    for i in range(N):
        tl.store(stamps_ptr + i, globaltimer())


@triton.jit  # type: ignore[untyped-decorator]
def announce_kernel(stamp_ptr: tl.tensor, SPIN_NS: tl.constexpr, FENCE: tl.constexpr) -> None:
    """Writes to the host's memory, and then goes on running."""
    begin = globaltimer()
    tl.store(stamp_ptr, begin)
    if FENCE:
        tl.inline_asm_elementwise(
            "fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
    now = globaltimer()
    while now - begin < SPIN_NS:
        now = globaltimer()


def clock_launches(stamps: torch.Tensor) -> list[Launch]:
    launches = [Launch(Label("stamps"), stamps_kernel, (1,), (stamps,), {"N": len(stamps)}, num_warps=1)]
    for fence in (False, True):
        constants: dict[str, int | float] = {"SPIN_NS": _SPIN_NS, "FENCE": fence}
        launches.append(Launch(Label("announce"), announce_kernel, (1,), (stamps,), constants, num_warps=1))
    return launches


def the_clock_inside_a_kernel(setting: Setting) -> Iterator[Finding]:
    device = setting.open()
    stamps, stream = device.host_buffer((_N_STAMPS,), torch.int64).tensor, device.stream()
    stamping, *announcing = map(device.bind, clock_launches(stamps))
    stream.enqueue(stamping)
    stream.synchronize()
    ticks = [tick for tick in stamps.diff().tolist() if tick > 0]
    yield Finding(f"globaltimer steps by {duration(min(ticks))}" if ticks else "globaltimer did not step")
    for name, kernel in zip(["without a fence", "with a fence"], announcing, strict=True):
        stamps.zero_()
        stream.enqueue(kernel)
        time.sleep(_SPIN_NS / 2e9)
        is_seen = bool(stamps[0]) and not stream.record().query()
        stream.synchronize()
        yield Finding(f"{name}, the host {'sees' if is_seen else 'does not see'} a running kernel's write")


PROBES = [
    cost_of_calls,
    queries_from_another_thread,
    what_a_pair_of_events_includes,
    alignment_of_the_clocks,
    streams_that_share_a_hardware_queue,
    depth_of_the_queue,
    events_inside_a_graph,
    the_clock_inside_a_kernel,
]
