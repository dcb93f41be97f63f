"""One stream's operations, in arrays: a long run has millions."""

from array import array
from bisect import bisect_left, bisect_right
from itertools import accumulate
from operator import le, sub
from typing import NamedTuple

from streamscope.tracing.records import Enqueued, Finished, OpInfo

NEVER = 2**63 - 1  # the time of what has not happened yet


class Op(NamedTuple):
    """One run of an operation."""

    info: OpInfo
    stream: int
    number: int
    enqueued: int
    cost: int  # what its launch took the host
    start: int
    end: int
    position: int  # tokens already in the cache
    n_tokens: int

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def leads_to(self) -> int:
        """The position of the token that its pass is for."""
        return self.position + self.n_tokens

    @property
    def bytes(self) -> int:
        return self.info.bytes + self.position * self.info.bytes_per_position

    @property
    def flops(self) -> int:
        return self.info.flops + self.position * self.info.flops_per_position


class Track:
    """`starts` and `ends` lag behind by what is still queued. Index 0 is operation number `first`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.first = 0
        self.ops, self.enqueued, self.costs = array("i"), array("q"), array("q")
        self.starts, self.ends = array("q"), array("q")
        self._busy = array("q", [0])  # the time worked before each operation; a wait is no work

    def add_enqueued(self, record: Enqueued, table: list[OpInfo]) -> None:
        times = [*self.enqueued[-1:], *record.times]
        if not len(record.ops) == len(record.times) == len(record.costs):
            raise ValueError("its lists differ in length")
        if max(record.ops, default=-1) >= len(table) or not all(map(le, times, times[1:])):
            raise ValueError("an operation is unknown, or out of order")
        self.ops.extend(record.ops)
        self.enqueued.extend(record.times)
        self.costs.extend(record.costs)

    def add_finished(self, record: Finished, table: list[OpInfo]) -> None:
        starts, ends = record.times[::2], record.times[1::2]
        n_before = len(self.ends)
        if len(starts) != len(ends) or n_before + len(ends) > len(self.ops) or not all(map(le, starts, ends)):
            raise ValueError("an operation ends before it starts, or was never enqueued")
        times = [*self.ends[-1:], *record.times]
        if min(map(sub, times[1:], times), default=0) < -4 * record.clock_error:
            raise ValueError("two operations overlap on one stream")
        infos = map(table.__getitem__, self.ops[n_before : n_before + len(ends)])
        durations = zip(infos, map(sub, ends, starts), strict=True)
        work = [0 if info.kind == "wait" else duration for info, duration in durations]
        self._busy[-1:] = array("q", accumulate(work, initial=self._busy[-1]))
        self.starts.extend(starts)
        self.ends.extend(ends)

    def depth_at(self, time: int) -> int:
        """Operations enqueued and not finished."""
        return max(0, bisect_right(self.enqueued, time) - bisect_right(self.ends, time))

    def started_between(self, begin: int, end: int) -> range:
        """As indices."""
        return range(bisect_left(self.starts, begin), bisect_left(self.starts, end))

    def busy_until(self, time: int) -> int:
        i = bisect_right(self.ends, time)
        if i == len(self.ends):
            return self._busy[i]
        return min(self._busy[i] + max(0, time - self.starts[i]), self._busy[i + 1])

    def forget_before(self, time: int) -> None:
        n = bisect_right(self.ends, time)
        for values in (self.ops, self.enqueued, self.costs, self.starts, self.ends, self._busy):
            del values[:n]
        self.first += n
