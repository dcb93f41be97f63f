"""When did each operation run? A GPU has its own clock, and tells only the time between two events.

So events are recorded around each operation, and measured from an anchor: one event whose time on the
host's clock is known. They are read only once they are complete, so timing never waits for the work.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from time import monotonic_ns

import torch

from streamscope.tracing.tracer import Times

# The two clocks drift apart, so an anchor does not last, and its error grows with its age.
MAX_DRIFT = 1e-4  # assumed of two quartz crystals; `make gpu-check` measures it
_ANCHOR_LIFE_NS = 100_000_000
_ANCHOR_TRIES = 3
_EVENT_RESOLUTION_NS = 1000


def timing_event(*, in_graph: bool = False) -> torch.cuda.Event:
    """Inside a graph an ordinary event is only a dependency; an external one is really recorded."""
    return torch.cuda.Event(enable_timing=True, external=in_graph)


@dataclass(frozen=True)
class Anchor:
    """An event whose time on the host's clock is known, to within `error` nanoseconds."""

    event: torch.cuda.Event
    time: int
    error: int

    @classmethod
    def take(cls, idle_stream: torch.cuda.Stream) -> "Anchor":
        """On an idle stream an event fires at once: somewhere between two readings of the host's clock."""
        event = timing_event()
        before = monotonic_ns()
        event.record(idle_stream)
        event.synchronize()
        after = monotonic_ns()
        return cls(event, (before + after) // 2, (after - before) // 2 + _EVENT_RESOLUTION_NS)

    def time_of(self, event: torch.cuda.Event) -> int:
        return self.time + round(float(self.event.elapsed_time(event)) * 1e6)

    def error_at(self, time: int) -> int:
        return self.error + round(abs(time - self.time) * MAX_DRIFT)


class Clock:
    """One for a device, so that all its streams are measured from the same anchors."""

    def __init__(self, idle_stream: torch.cuda.Stream) -> None:
        self._stream = idle_stream
        self._anchor: Anchor | None = None

    def recent_anchor(self) -> Anchor:
        if self._anchor is None or monotonic_ns() - self._anchor.time > _ANCHOR_LIFE_NS:
            tries = (Anchor.take(self._stream) for _ in range(_ANCHOR_TRIES))
            self._anchor = min(tries, key=lambda anchor: anchor.error)
        return self._anchor


@dataclass(frozen=True)
class _Interval:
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
    """Times one stream's operations while it is the current one. The host adds, and the collector reads."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._unread: deque[_Interval] = deque()
        self._spare_marks: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []  # making one costs a call
        self._times: list[int] = []
        self._error = 0
        self._reading = threading.RLock()
        self.n_read = 0

    def time(self, enqueue: Callable[[], object], shares: Sequence[int] = ()) -> None:
        """One operation; or several, among which the time is divided in proportion to their `shares`."""
        anchor, spare = self._clock.recent_anchor(), self._spare_marks
        start, end = marks = spare.pop() if spare else (timing_event(), timing_event())
        start.record()
        enqueue()
        end.record()
        # Only now may the collector see it: an event that has not been recorded reads as complete.
        self._unread.append(_Interval(anchor, marks, end, lambda: spare.append(marks), shares))

    def time_marked(
        self, replay: Callable[[], object], marks: Sequence[torch.cuda.Event], on_read: Callable[[], None]
    ) -> None:
        """A graph that records its own marks."""
        anchor, done = self._clock.recent_anchor(), torch.cuda.Event()
        replay()
        done.record()  # the marks themselves may still show the replay before
        self._unread.append(_Interval(anchor, marks, done, on_read))

    def collect(self) -> None:
        """Read the marks of all that has finished, which frees them."""
        # After a fault every call fails, and the host's next one will say why.
        with self._reading, suppress(RuntimeError):
            while self._unread and self._unread[0].done.query():
                times, interval = self._unread[0].boundaries(), self._unread.popleft()
                self._times += chain.from_iterable(pairwise(times))
                self._error = max(self._error, interval.anchor.error_at(times[-1]))
                self.n_read += len(times) - 1
                interval.on_read()

    def read(self) -> Times:
        with self._reading:
            self.collect()
            times, self._times, self._error = Times(self._times, self._error), [], 0
        return times
