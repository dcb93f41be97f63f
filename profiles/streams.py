"""Sorts a profile's work into streams, and joins each operation to the call that launched it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import accumulate, pairwise

from streamscope.profiles.events import Correlation, DeviceEvent, HostEvent, StreamId


class Stream:
    """Its lists have an entry for each operation, in the order in which they started."""

    def __init__(self, index: int, work: list[DeviceEvent], calls: "ApiCalls") -> None:
        self.index, self.id = index, work[0].stream
        self.work = sorted(work, key=lambda op: (op.start, op.end, op.correlation or (0, 0)))
        self.launches = [calls.get(op.correlation) for op in self.work]
        self.ended = list(accumulate((op.end for op in self.work), max))  # it, and all before it
        # A stream keeps order, so an operation was queued no later than any that ran after it.
        latest = [calls.queued_by(op) for op in self.work]
        self.enqueued = list(accumulate(reversed(latest), min))[::-1]
        is_new = (a.correlation is None or a.correlation != b.correlation for a, b in pairwise(self.work))
        self._n_launches = list(accumulate(is_new, initial=1))  # a graph's nodes share one

    def n_queued_before(self, call: HostEvent) -> int:
        n = bisect_right(self.enqueued, call.begin)
        # Older files count whole microseconds. Within one, the correlation gives the order.
        while n and self.enqueued[n - 1] == call.begin and _is_later(self.work[n - 1], call):
            n -= 1
        return n

    def n_ended_by(self, time: int) -> int:
        return bisect_right(self.ended, time)

    def n_launches_pending(self, call: HostEvent) -> int:
        first, last = self.n_ended_by(call.begin), self.n_queued_before(call) - 1
        return self._n_launches[last] - self._n_launches[first] + 1 if first <= last else 0


def _is_later(op: DeviceEvent, call: HostEvent) -> bool:
    return bool(op.correlation and call.correlation and op.correlation >= call.correlation)


class ApiCalls:
    """The host's calls of CUDA, by their correlation."""

    def __init__(self, calls: list[HostEvent]) -> None:
        self._calls: dict[Correlation, HostEvent] = {}
        for call in calls:
            # Of two with one number, the outer is the program's own call.
            if call.correlation and (known := self._calls.setdefault(call.correlation, call)) is not call:
                self._calls[call.correlation] = min(known, call, key=lambda each: (each.begin, -each.end))
        self._in_order = sorted(self._calls)

    def get(self, correlation: Correlation | None) -> HostEvent | None:
        return self._calls.get(correlation) if correlation else None

    def queued_by(self, op: DeviceEvent) -> int:
        """When its launch began. If that is not in the file, it began before the next call that is."""
        call = self.get(op.correlation)
        if call is None and op.correlation:
            following = self._in_order[(i := bisect_left(self._in_order, op.correlation)) : i + 1]
            if following and following[0][0] == op.correlation[0]:
                call = self._calls[following[0]]
        return min(op.start, call.begin) if call else op.start


def sort_into_streams(work: list[DeviceEvent], calls: ApiCalls) -> list[Stream]:
    by_stream: dict[StreamId, list[DeviceEvent]] = defaultdict(list)
    for op in work:
        by_stream[op.stream].append(op)
    in_order = sorted(by_stream, key=lambda stream: (stream.device, stream.process, stream.number))
    return [Stream(index, by_stream[stream], calls) for index, stream in enumerate(in_order)]
