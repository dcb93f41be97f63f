"""One stream's operations, in arrays: a long run has millions."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import le, sub
from struct import Struct
from typing import NamedTuple

from streamscope.tracing.records import LARGEST_NUMBER, Enqueued, Finished, OpInfo, StreamOpened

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
    more_bytes: int  # than its entry in the table says
    more_flops: int

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def leads_to(self) -> int:
        """The position of the token that its pass is for."""
        return self.position + self.n_tokens

    @property
    def bytes(self) -> int:
        return self.info.bytes + self.position * self.info.bytes_per_position + self.more_bytes

    @property
    def flops(self) -> int:
        return self.info.flops + self.position * self.info.flops_per_position + self.more_flops


class Track:
    """`starts` and `ends` lag behind by what is still queued. Index 0 is operation number `first`."""

    def __init__(self, opened: StreamOpened) -> None:
        self.name, self.kind, self.device = opened.name, opened.kind, opened.device
        self.may_overlap, self.first = opened.may_overlap, 0
        self.ops, self.enqueued, self.costs = array("i"), array("q"), array("q")
        self.more_bytes, self.more_flops = array("q"), array("q")  # only up to the last that has any
        self.launch_times: dict[int, int | None] = {}  # by number, where `enqueued` is not that time
        self.starts, self.ends = array("q"), array("q")
        # `ends` must be in order, to be searched. So where one operation can end inside another, it
        # holds the time by which all so far had ended.
        self.own_ends = array("q") if opened.may_overlap else self.ends
        self._busy = array("q", [0])  # the time worked before each operation; a wait is no work
        self._seen, self._waits = set[int](), set[int]()  # indices into the table

    @property
    def title(self) -> str:
        return f"{self.device} {self.name}".lstrip()

    def add_enqueued(self, record: Enqueued, table: list[OpInfo]) -> None:
        lists = record.times, record.costs, record.bytes or record.ops, record.flops or record.ops
        if {*map(len, lists)} != {len(record.ops)}:
            raise ValueError("its lists differ in length")
        kinds = set(record.ops)
        if max(kinds, default=-1) >= len(table) or not follow(self.enqueued, record.times):
            raise ValueError("an operation is unknown, or out of order")
        self._waits.update(index for index in kinds - self._seen if table[index].kind == "wait")
        self._seen |= kinds
        self._add_amounts(record, len(self.ops))
        _append(self.ops, record.ops)
        _append(self.enqueued, record.times)
        _append(self.costs, record.costs)

    def _add_amounts(self, record: Enqueued | Finished, n_before: int) -> None:
        for values, more in (self.more_bytes, record.bytes), (self.more_flops, record.flops):
            if more:
                _append(values, [0] * (n_before - len(values)) + more)

    def add_finished(self, record: Finished) -> None:
        starts, ends = record.times[::2], record.times[1::2]
        if len(starts) != len(ends) or len(self.ends) + len(ends) > len(self.ops):
            raise ValueError("an operation has no end, or was never enqueued")
        if {len(record.bytes), len(record.flops)} - {0, len(ends)}:
            raise ValueError("its lists differ in length")
        self._add_amounts(record, len(self.ends))
        if self.may_overlap:
            self._add_overlapping(starts, ends)
            return
        if not follow(self.ends, record.times):  # a device's own clock may be off, but only by so much
            times = [*self.ends[-1:], *record.times]
            overlap = -min(map(sub, times[1:], times))
            if (
                overlap > 4 * record.clock_error
                or not all(map(le, starts, ends))
                or not follow([], sorted(times))
            ):
                raise ValueError("an operation ends before it starts, or overlaps another on its stream")
        work: Iterable[int] = map(sub, ends, starts)
        if self._waits:
            ops = self.ops[len(self.ends) : len(self.ends) + len(ends)]
            work = (0 if op in self._waits else time for op, time in zip(ops, work, strict=True))
        _append(self._busy, list(accumulate(work, initial=self._busy.pop())))
        _append(self.starts, starts)
        _append(self.ends, ends)

    def _add_overlapping(self, starts: list[int], ends: list[int]) -> None:
        if not (follow(self.starts, starts) and follow([], sorted(ends)) and all(map(le, starts, ends))):
            raise ValueError("an operation ends before it starts, or is out of order")
        ended = list(accumulate(ends, max, initial=self.ends[-1] if self.ends else 0))
        work = map(sub, ended[1:], map(max, starts, ended))
        _append(self._busy, list(accumulate(work, initial=self._busy.pop())))
        _append(self.starts, starts)
        _append(self.ends, ended[1:])
        _append(self.own_ends, ends)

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
        return max(self._busy[i], self._busy[i + 1] - (self.ends[i] - time))

    def is_in_use(self, begin: int, end: int) -> bool:
        """Whether any of [begin, end) lies between its first launch and its last operation's end."""
        return bool(self.ops) and self.enqueued[0] < end and self.done_by(NEVER) > begin

    def done_by(self, time: int) -> int:
        """When all that was enqueued before this time had ended."""
        n = bisect_left(self.enqueued, time)
        return NEVER if n > len(self.ends) else self.ends[n - 1] if n else 0

    def forget_before(self, time: int) -> None:
        n = bisect_right(self.ends, time)
        if self.may_overlap:
            del self.own_ends[:n]
        for values in (self.ops, self.enqueued, self.costs, self.starts, self.ends, self._busy):
            del values[:n]
        del self.more_bytes[:n], self.more_flops[:n]
        self.first += n


def follow(earlier: Sequence[int], times: list[int]) -> bool:
    """Whether the times go on in order, and within their limits. Sorting is the fastest way to tell."""
    least = earlier[-1] if earlier else 0
    return not times or (times == sorted(times) and least <= times[0] and times[-1] < LARGEST_NUMBER)


def _append(values: "array[int]", more: list[int]) -> None:
    values.frombytes(Struct(f"{len(more)}{values.typecode}").pack(*more))  # four times as fast as `extend`
