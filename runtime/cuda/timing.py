"""When did each operation run? Events are recorded around it, and measured from one of the clock's anchors.

They are read only once they are complete, so timing never waits for the work.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import torch

from streamscope.runtime.cuda.clock import Anchor, Clock, timing_event
from streamscope.tracing.tracer import Times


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
