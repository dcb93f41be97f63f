"""When did each operation run? A GPU has its own clock, and tells only the time between two events.

So events are recorded around each operation, and measured from an anchor: one event whose time on the
host's clock is known. They are read only once they are complete, so timing never waits for the work.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from time import monotonic_ns

import torch

from streamscope.tracing.tracer import Times

# `elapsed_time` is a float32 of milliseconds, and the two clocks drift, so an anchor does not last.
_ANCHOR_LIFE_NS = 500_000_000
_ANCHOR_TRIES = 3
_EVENT_RESOLUTION_NS = 1000


def timing_event(*, in_graph: bool = False) -> torch.cuda.Event:
    """Inside a graph an ordinary event is only a dependency; an external one is really recorded."""
    return torch.cuda.Event(enable_timing=True, external=in_graph)


@dataclass(frozen=True)
class Anchor:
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


@dataclass(frozen=True)
class _Interval:
    """Operations back to back: one between each mark and the next."""

    anchor: Anchor
    marks: Sequence[torch.cuda.Event]
    done: torch.cuda.Event
    on_read: Callable[[], None] | None = None


class EventTimer:
    """Times operations on the current stream. The host adds to it while the collector reads."""

    def __init__(self, device: torch.device) -> None:
        self._clock_stream = torch.cuda.Stream(device)
        self._anchor: Anchor | None = None
        self._unread: deque[_Interval] = deque()
        self.n_read = 0

    def time_operation(self, enqueue: Callable[[], object]) -> None:
        anchor, start, end = self._recent_anchor(), timing_event(), timing_event()
        start.record()
        enqueue()
        end.record()
        self._unread.append(
            _Interval(anchor, (start, end), end)
        )  # only now: unrecorded, it reads as complete

    def time_graph(
        self, replay: Callable[[], object], marks: Sequence[torch.cuda.Event], on_read: Callable[[], None]
    ) -> None:
        anchor, done = self._recent_anchor(), torch.cuda.Event()
        replay()
        done.record()  # the marks themselves may still show the replay before
        self._unread.append(_Interval(anchor, marks, done, on_read))

    def read(self) -> Times:
        starts_and_ends: list[int] = []
        error = 0
        with suppress(RuntimeError):  # after a fault every call fails, and the host's next one will say why
            while self._unread and self._unread[0].done.query():
                interval = self._unread[0]
                times = [interval.anchor.time_of(mark) for mark in interval.marks]
                starts_and_ends += chain.from_iterable(pairwise(times))
                error = max(error, interval.anchor.error)
                self._unread.popleft()
                if interval.on_read:
                    interval.on_read()
        self.n_read += len(starts_and_ends) // 2
        return Times(starts_and_ends, error)

    def _recent_anchor(self) -> Anchor:
        if self._anchor is None or monotonic_ns() - self._anchor.time > _ANCHOR_LIFE_NS:
            tries = (Anchor.take(self._clock_stream) for _ in range(_ANCHOR_TRIES))
            self._anchor = min(tries, key=lambda anchor: anchor.error)
        return self._anchor
