"""A run as far as it is known: its records, indexed by time."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from streamscope.tracing import records
from streamscope.tracing.records import OpInfo, Record

NEVER = 2**63 - 1  # the time of what has not happened yet


@dataclass
class Span:
    """A call on the host."""

    name: str
    line: int | None
    depth: int
    begin: int
    end: int = NEVER


class Op(NamedTuple):
    """One run of an operation."""

    info: OpInfo
    stream: int
    enqueued: int
    start: int
    end: int
    position: int  # tokens already in the cache

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def bytes(self) -> int:
        return self.info.bytes + self.position * self.info.bytes_per_position

    @property
    def flops(self) -> int:
        return self.info.flops + self.position * self.info.flops_per_position


class Track:
    """One stream's operations, in order. `starts` and `ends` lag behind by what is still queued."""

    def __init__(self) -> None:
        self.ops, self.enqueued, self.starts, self.ends = array("q"), array("q"), array("q"), array("q")

    def depth_at(self, time: int) -> int:
        """Operations enqueued and not finished."""
        return max(0, bisect_right(self.enqueued, time) - bisect_right(self.ends, time))


class Recording:
    def __init__(self, initial: Iterable[Record] = ()) -> None:
        self.status = records.Status("Starting")
        self.info: records.RunInfo | None = None
        self.switches: dict[str, str | int | float | bool] = {}
        self.stopped: records.Stopped | None = None
        self.failure: records.Failed | None = None
        self.horizon = 0
        self.clock_error = 0
        self.table: list[OpInfo] = []
        self.tracks: dict[int, Track] = defaultdict(Track)
        self.spans: list[Span] = []
        self.decodes: list[Span] = []
        self.passes: list[records.Pass] = []
        self.tokens: list[records.Token] = []
        self._open_spans: list[Span] = []
        self.extend(initial)

    def extend(self, new: Iterable[Record]) -> None:
        for record in new:
            self._add(record)

    def _add(self, record: Record) -> None:
        match record:
            case records.Status():
                self.status = record
            case records.RunInfo():
                self.info = record
            case records.Switches():
                self.switches |= record.values
            case records.OpTable():
                self.table += record.entries
            case records.Enqueued():
                self.tracks[record.stream].ops.extend(record.ops)
                self.tracks[record.stream].enqueued.extend(record.times)
            case records.Finished():
                self.tracks[record.stream].starts.extend(record.starts)
                self.tracks[record.stream].ends.extend(record.ends)
                self.clock_error = max(self.clock_error, record.clock_error)
            case records.SpanBegin():
                span = Span(record.name, record.line, len(self._open_spans), record.time)
                self._open_spans.append(span)
                self.spans.append(span)
                if span.name == "decode":
                    self.decodes.append(span)
            case records.SpanEnd():
                self._open_spans.pop().end = record.time
            case records.Pass():
                self.passes.append(record)
            case records.Token():
                self.tokens.append(record)
            case records.Horizon():
                self.horizon = record.time
            case records.Stopped():
                self.stopped = record
            case records.Failed():
                self.failure = record

    @property
    def is_held(self) -> bool:
        """Whether the engine is, right now, waiting for a slow viewer to catch up."""
        return bool(self._open_spans) and self._open_spans[-1].name == "hold"

    def op(self, stream: int, number: int) -> Op:
        track = self.tracks[stream]
        enqueued = track.enqueued[number]
        start, end = (
            (track.starts[number], track.ends[number]) if number < len(track.ends) else (NEVER, NEVER)
        )
        n_passes = bisect_right(self.passes, enqueued, key=attrgetter("time"))
        position = self.passes[n_passes - 1].position if n_passes else 0
        return Op(self.table[track.ops[number]], stream, enqueued, start, end, position)

    def ops_enqueued(self, begin: int, end: int) -> list[Op]:
        """What the host enqueued in [begin, end), stream by stream."""
        return [
            self.op(stream, number)
            for stream, track in sorted(self.tracks.items())
            for number in range(bisect_left(track.enqueued, begin), bisect_left(track.enqueued, end))
        ]

    def spans_begun(self, begin: int, end: int) -> list[Span]:
        key = attrgetter("begin")
        return self.spans[bisect_left(self.spans, begin, key=key) : bisect_left(self.spans, end, key=key)]

    def depth_at(self, time: int) -> int:
        return sum(track.depth_at(time) for track in self.tracks.values())

    def n_tokens_at(self, time: int) -> int:
        return bisect_right(self.tokens, time, key=attrgetter("time"))
