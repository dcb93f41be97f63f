"""When did each operation run? Events are recorded around it, and measured from one of the clock's anchors.

They are read only once they are complete, so timing never waits for the work.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from statistics import median_low
from time import monotonic_ns
from typing import NamedTuple

import torch

from streamscope.runtime.cuda.clock import Anchor, Clock, timing_event
from streamscope.runtime.cuda.current import on_stream
from streamscope.runtime.operations import Operation
from streamscope.tracing.records import TIMED_AS_ONE, EventCost, OpInfo, OpKind
from streamscope.tracing.tracer import Times

_N_EVENTS, _N_ROUNDS = 32, 3
_HOLD_CYCLES = 2_000_000  # about a millisecond


class _Interval(NamedTuple):
    """Operations back to back: one between each mark and the next, or several that share two marks."""

    anchor: Anchor
    marks: Sequence[torch.cuda.Event]
    done: torch.cuda.Event
    on_read: Callable[[], None]  # the marks may then be recorded again
    shares: Sequence[int] = ()

    def boundaries(self) -> list[int]:
        times = [self.anchor.time_of(mark) for mark in self.marks]
        if not self.shares:
            return times
        (start, end), total = times, sum(self.shares)
        return [start + (end - start) * part // total for part in accumulate(self.shares, initial=0)]


class EventTimer:
    """Times one stream's operations. The host adds, and the collector reads."""

    def __init__(self, stream: torch.cuda.Stream, clock: Clock) -> None:
        self._stream, self._clock = stream, clock
        self._unread: deque[_Interval] = deque()
        self._spare_marks: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []  # making one costs a call
        self._times: list[int] = []
        self._error = self._last_end = 0
        self._reading = threading.RLock()
        self.n_read = 0

    def time(self, enqueue: Callable[[], object], shares: Sequence[int] = ()) -> None:
        """One operation; or several, among which the time is divided in proportion to their `shares`."""
        anchor, spare = self._clock.recent_anchor(), self._spare_marks
        start, end = marks = spare.pop() if spare else (timing_event(), timing_event())
        start.record(self._stream)
        enqueue()
        end.record(self._stream)
        # Only now may the collector see it: an event that has not been recorded reads as complete.
        self._unread.append(_Interval(anchor, marks, end, lambda: spare.append(marks), shares))

    def time_marked(
        self, replay: Callable[[], object], marks: Sequence[torch.cuda.Event], on_read: Callable[[], None]
    ) -> None:
        """A graph that records its own marks."""
        anchor, done = self._clock.recent_anchor(), torch.cuda.Event()
        replay()
        done.record(self._stream)  # the marks themselves may still show the replay before
        self._unread.append(_Interval(anchor, marks, done, on_read))

    def collect(self) -> None:
        """Read the marks of all that has finished, which frees them."""
        # After a fault every call fails, and the host's next one will say why.
        with self._reading, suppress(RuntimeError), torch.cuda.device(self._stream.device):
            while self._unread and self._unread[0].done.query():
                times, interval = self._unread[0].boundaries(), self._unread.popleft()
                self._times += chain.from_iterable(pairwise(times))
                overlap, self._last_end = self._last_end - times[0], times[-1]  # if two anchors disagree
                self._error = max(self._error, interval.anchor.error_at(times[-1]), overlap)
                self.n_read += len(times) - 1
                interval.on_read()

    def read(self) -> Times:
        with self._reading:
            if self._unread:
                self.collect()
            times, self._times, self._error = Times(self._times, self._error), [], 0
        return times


def measure_event_cost(idle_stream: torch.cuda.Stream) -> EventCost:
    """What the events themselves cost. A recording has the figures, so that a report can allow for it."""
    events, on_host, on_device = [timing_event() for _ in range(_N_EVENTS)], [], []
    with on_stream(idle_stream):
        for _ in range(_N_ROUNDS):
            torch.cuda._sleep(_HOLD_CYCLES)  # so that the GPU finds all the events queued, back to back
            begin = monotonic_ns()
            for event in events:
                event.record(idle_stream)
            on_host.append((monotonic_ns() - begin) // _N_EVENTS)
            events[-1].synchronize()
            on_device.append(round(events[0].elapsed_time(events[-1]) * 1e6 / (_N_EVENTS - 1)))
    return EventCost(median_low(on_host), min(on_device))


def described_as_one(kind: OpKind, kernels: Sequence[Operation]) -> OpInfo:
    """Several kernels between one pair of events: for the tokens that are not timed by kernel."""
    infos = [kernel.info for kernel in kernels]
    if len(infos) == 1:
        return infos[0]
    return OpInfo(
        kind,
        f"{len(infos)} kernels, {TIMED_AS_ONE}",
        layer=infos[0].layer if len({info.layer for info in infos}) == 1 else None,
        kernel=TIMED_AS_ONE,
        bytes=sum(info.bytes for info in infos),
        flops=sum(info.flops for info in infos),
        bytes_per_position=sum(info.bytes_per_position for info in infos),
        flops_per_position=sum(info.flops_per_position for info in infos),
        family="product",  # which takes most of the time
        n_kernels=len(infos),
    )


def launch_each(kernels: Sequence[Operation]) -> None:
    for kernel in kernels:
        kernel.executable()
