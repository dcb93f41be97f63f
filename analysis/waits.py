"""What one wait was for: the queue before it, the bytes that it moved, and what ran meanwhile."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from streamscope.analysis.callers import caller, where
from streamscope.analysis.causes import NOT_THE_PROGRAMS, Cause, reason_of
from streamscope.analysis.remedies import remedy_for
from streamscope.common.units import counted, size
from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Op

_TO_OR_FROM_HOST = ("upload", "download")
_PREPARING_A_COPY_NS = 1_000_000  # on an empty stream, a copy starts within this


class WaitPlace(NamedTuple):
    """Waits that have the same are reported together."""

    call: str
    where: str | None
    library: str | None
    reason: str


class Split(NamedTuple):
    """These add up to the wait."""

    queue: int  # waiting for work to finish
    moving: int  # while bytes went to or from the host
    call: int  # the call's own cost, such as returning to the program


@dataclass(frozen=True)
class Wait:
    """A call that blocked."""

    recording: Recording
    span: Span

    @property
    def end(self) -> int:
        return max(self.span.begin, min(self.span.end, self.recording.horizon))

    @property
    def duration(self) -> int:
        return self.end - self.span.begin

    @property
    def caller(self) -> str:
        return caller(self.recording, self.span)

    @cached_property
    def cause(self) -> Cause:
        remedy = remedy_for(self.recording, self.span, self.reason) if self.is_worth_removing else ""
        return Cause(self.reason, remedy)

    @property
    def is_worth_removing(self) -> bool:
        """Not in the set-up, and not at the end of a script with no loop, which has to read its results."""
        recording = self.recording
        has_no_loop = recording.kind == "script" and sum(not s.is_partial for s in recording.steps) == 1
        return self.is_in_turn and (not has_no_loop or recording.launches_kernel(self.end))

    @property
    def is_in_turn(self) -> bool:
        return not ((step := self.recording.steps.latest(self.span.begin)) and step.is_partial)

    @cached_property
    def reason(self) -> str:
        info, thread = self.recording.info, self.recording.threads[self.span.thread]
        is_last = self.span is thread.waits[-1] and thread.last_launch_before(NEVER) < self.span.begin
        is_torch = info is not None and info.software == "torch.profiler"
        return reason_of(
            self.span,
            self.copy and self.copy.info,
            is_profile=self.recording.kind == "profile",
            ends_a_torch_profile=is_last and is_torch,
        )

    def pending_at(self, time: int) -> dict[int, range]:
        """For each stream, what is awaited and not yet finished, as indices of its track."""
        pending = {}
        for stream, n_ops in self.span.awaited:
            if stream < len(self.recording.tracks):
                track = self.recording.tracks[stream]
                if ops := range(bisect_right(track.ends, time), min(n_ops - track.first, len(track.ops))):
                    pending[stream] = ops
        return pending

    def n_pending_at(self, time: int) -> int:
        return sum(map(len, self.pending_at(time).values()))

    @cached_property
    def last(self) -> Op | None:
        """The operation whose end it waited for. None if all had ended before the call."""
        ops = (self.recording.op(stream, ops[-1]) for stream, ops in self.pending_at(self.span.begin).items())
        return max(ops, key=lambda op: op.end, default=None)

    @property
    def copy(self) -> Op | None:
        """The copy to or from the host that it was for. Any before that one are part of the queue."""
        is_copy = self.last and self.last.info.kind in _TO_OR_FROM_HOST and self.span.kind != "queue full"
        return self.last if is_copy else None

    @property
    def moving(self) -> tuple[int, int]:
        """When that copy ran during the wait. The two times are the same if it did not."""
        start, end = (self.copy.start, self.copy.end) if self.copy else (0, 0)
        return max(self.span.begin, min(start, self.end)), max(self.span.begin, min(end, self.end))

    @cached_property
    def unexplained(self) -> int:
        """The time in which it was probably waiting for work that is not in the file."""
        return sum(end - begin for begin, end in self.recording.unexplained_in(self.span.begin, self.end))

    @cached_property
    def split(self) -> Split:
        begin, moving = self.span.begin, self.moving[1] - self.moving[0]
        gaps = self.recording.unexplained_in(begin, self.end)
        done = max(min(self.last.end, self.end) if self.last else begin, gaps[-1][1] if gaps else begin)
        is_alone = self.copy and self.n_pending_at(begin) == 1 and not gaps
        queue = 0 if is_alone and done - begin - moving < _PREPARING_A_COPY_NS else done - begin - moving
        return Split(queue, moving, self.duration - queue - moving)

    @cached_property
    def meanwhile(self) -> Counter[str]:
        """How long each kernel ran during the wait, on any stream of the same device; and other copies."""
        tracks, table, begin, end = self.recording.tracks, self.recording.table, self.span.begin, self.end
        devices = {
            tracks[stream].device for stream, n_ops in self.span.awaited if n_ops and stream < len(tracks)
        }
        times = Counter[str]()
        own = self.copy and (self.copy.stream, self.copy.number)
        for stream, track in enumerate(tracks):
            if track.device in devices:
                for i in range(bisect_right(track.ends, begin), bisect_left(track.starts, end)):
                    if (info := table[track.ops[i]]).kind != "wait" and (stream, track.first + i) != own:
                        time = min(track.own_ends[i], end) - max(track.starts[i], begin)
                        times[info.kernel_name or info.title] += time
        return +times

    def target(self, *, is_brief: bool = False) -> str:
        """What it waited for, such as "704 B to pageable memory, behind 16 operations on stream 27"."""
        if self.span.kind == "queue full":
            return "room in the queue"
        pending = self.pending_at(self.span.begin)
        n_ahead = sum(map(len, pending.values())) - bool(self.copy)
        names = [self.recording.tracks[stream].title for stream in pending]
        streams = names[0] if len(names) == 1 else counted(len(names), "stream")
        ahead = counted(n_ahead, "operation") + ("" if is_brief else f" on {streams}")
        if (copy := self.copy) and is_brief:
            return f"{size(copy.bytes) if copy.bytes else 'a'} {copy.info.memory} copy".replace("  ", " ")
        if copy:
            direction = "to" if copy.info.kind == "download" else "from"
            memory = f"{copy.info.memory} memory" if copy.info.memory else "the host"
            moved = f"{size(copy.bytes) if copy.bytes else 'a copy'} {direction} {memory}"
            return f"{moved}, behind {ahead}" if n_ahead else moved
        if n_ahead:
            return ahead
        return (
            "work not in the file"
            if self.unexplained
            else "nothing" + ("" if is_brief else ": the queue was empty")
        )

    @property
    def is_the_loops_own(self) -> bool:
        return self.reason not in NOT_THE_PROGRAMS

    @property
    def place(self) -> WaitPlace:
        return WaitPlace(self.span.name, self.where, self.library, self.reason)

    @property
    def library(self) -> str | None:
        return self.span.library if self.span.library and self.span.kind != "queue full" else None

    @property
    def where(self) -> str | None:
        """Which launch finds the queue full is chance, so no place is sought for that wait."""
        is_placeless = self.span.kind == "queue full" and not self.span.source
        return None if is_placeless else where(self.recording, self.span)


def latest_in_loop(waits: Iterable[Wait]) -> Wait:
    """Of one place. It is the one to advise on, since only a late wait shows that a buffer is reused."""
    return max(waits, key=lambda wait: (wait.is_in_turn, wait.span.begin))


def longest_first(recording: Recording) -> list[Span]:
    spans = [span for thread in recording.threads for span in thread.waits]
    return sorted(spans, key=lambda span: (span.begin - min(span.end, recording.horizon), span.begin))


def by_place(recording: Recording, spans: list[Span]) -> list[list[Span]]:
    """The waits of each call, place and cause. The groups with the most time come first."""
    groups: dict[object, list[Span]] = defaultdict(list)
    for span in spans:
        groups[Wait(recording, span).place].append(span)
    return sorted(groups.values(), key=lambda group: -total_time(recording, group))


def total_time(recording: Recording, spans: list[Span]) -> int:
    return sum(max(0, min(span.end, recording.horizon) - span.begin) for span in spans)


@dataclass
class LineTotal:
    """A script's waits at one line."""

    longest: Span
    count: int = 0
    time: int = 0


class WaitsByLine:
    """Kept up to date as a script runs, at a cost that does not grow with the run."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._totals: dict[tuple[str, ...], LineTotal] = {}
        self._counted_until: dict[int, int] = {}  # for each thread

    def of(self, span: Span) -> LineTotal | None:
        return self._totals.get(_line(span))

    def update(self) -> list[LineTotal]:
        """Those with the most time come first."""
        oldest = self._recording.steps[0].time if self._recording.steps else 0
        for number, thread in enumerate(self._recording.threads):
            for span in during(thread.waits, self._counted_until.get(number, -1), NEVER):
                if span.end != NEVER:
                    total, time = self._totals.setdefault(_line(span), LineTotal(span)), span.end - span.begin
                    total.count, total.time = total.count + 1, total.time + time
                    if time > total.longest.end - total.longest.begin or total.longest.begin < oldest:
                        total.longest = span
                    self._counted_until[number] = span.end
        return sorted(self._totals.values(), key=lambda total: -total.time)


def _line(span: Span) -> tuple[str, ...]:
    return span.source, span.library, span.name, span.kind
