"""A GPU has its own clock, and tells only the time between two events. This relates it to the host's.

An anchor is an event whose time on the host's clock is known. Two anchors give the ratio of the two clocks'
speeds, which under WSL2 can be several percent from one.
"""

from dataclasses import dataclass, replace
from time import monotonic_ns

import torch

_LONGEST_LIFE_NS = 100_000_000  # of an anchor
_TRIES = 3
_EVENT_RESOLUTION_NS = 1000
_LEAST_RATE_ERROR = 1e-6  # CUDA gives a time as a float32


def timing_event(*, in_graph: bool = False) -> torch.cuda.Event:
    """Inside a graph an ordinary event is only a dependency; an external one is really recorded."""
    return torch.cuda.Event(enable_timing=True, external=in_graph)


@dataclass(frozen=True)
class Anchor:
    """An event whose time on the host's clock is known, to within `error` nanoseconds."""

    event: torch.cuda.Event
    time: int
    error: int
    rate: float = 1.0  # the host's nanoseconds in one of the GPU's
    rate_error: float = 1.0  # nothing is known of it until there are two anchors

    @classmethod
    def take(cls, idle_stream: torch.cuda.Stream) -> "Anchor":
        """On an idle stream an event fires at once: somewhere between two readings of the host's clock."""
        event = timing_event()
        before = monotonic_ns()
        event.record(idle_stream)
        event.synchronize()
        after = monotonic_ns()
        return cls(event, (before + after) // 2, (after - before) // 2 + _EVENT_RESOLUTION_NS)

    def with_rate_since(self, earlier: "Anchor") -> "Anchor":
        on_gpu = max(1.0, float(earlier.event.elapsed_time(self.event)) * 1e6)
        rate_error = (earlier.error + self.error) / on_gpu + _LEAST_RATE_ERROR
        return replace(self, rate=(self.time - earlier.time) / on_gpu, rate_error=rate_error)

    def time_of(self, event: torch.cuda.Event) -> int:
        return self.time + round(float(self.event.elapsed_time(event)) * 1e6 * self.rate)

    def error_at(self, time: int) -> int:
        return self.error + round(abs(time - self.time) * self.rate_error / self.rate)


class Clock:
    """One for a GPU, so that all its streams are measured from the same anchors."""

    def __init__(self, idle_stream: torch.cuda.Stream) -> None:
        self._stream = idle_stream
        self._first = self._anchor = self._best_anchor()  # the rate is measured from the first
        self._expires = 0

    def recent_anchor(self) -> Anchor:
        if monotonic_ns() > self._expires:
            self._renew()
        return self._anchor

    def _renew(self) -> None:
        last, new = self._anchor, self._best_anchor()
        miss = abs(last.time_of(new.event) - new.time)
        has_changed = miss > last.error_at(new.time) + new.error
        if has_changed:
            self._first = last  # the older anchors say nothing about the present rate
        new = new.with_rate_since(self._first)
        if has_changed:  # then it may change as much again, and the last anchor's times were worse than said
            new = replace(new, error=new.error + miss, rate_error=new.rate_error + abs(new.rate - last.rate))
        # A rate is trusted for no longer than it took to measure.
        self._anchor, self._expires = new, new.time + min(_LONGEST_LIFE_NS, new.time - self._first.time)

    def _best_anchor(self) -> Anchor:
        with torch.cuda.device(self._stream.device):
            return min((Anchor.take(self._stream) for _ in range(_TRIES)), key=lambda anchor: anchor.error)
