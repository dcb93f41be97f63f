"""The state of a run at one instant: what the host is in, what is queued, what the host buffer holds."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from streamscope.analysis.steps import Step, token_number
from streamscope.tracing.host_thread import HostThread, Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import DRAFT_STREAM, StreamKind
from streamscope.tracing.track import NEVER, Op

_COPY_SEARCH = 4096  # operations; more than lie between two copies of results, but for a long prompt


class BufferState(Enum):
    EMPTY = "empty"
    STALE = "stale"
    IN_FLIGHT = "in flight"
    READY = "ready"


class QueueState(NamedTuple):
    """One stream now. Its operations are done up to index `head` of its track, and enqueued up to `tail`."""

    stream: int
    name: str
    kind: StreamKind
    head: int
    tail: int
    running: Op | None  # if its times are not known yet, only by inference: it is first in the queue

    @property
    def depth(self) -> int:
        return self.tail - self.head


@dataclass(frozen=True)
class Moment:
    """One instant of a step. The screen draws the one at the playhead."""

    step: Step
    time: int
    followed: Span | None = None  # while this call lasts, its thread is the one that is shown

    @property
    def recording(self) -> Recording:
        return self.step.recording

    @cached_property
    def thread(self) -> HostThread:
        """The one that matters to the device now: it waits, or else it was the last to launch."""
        threads, time = self.recording.launching_threads, self.time
        if self.followed and self.followed.begin <= time < self.followed.end:
            return self.recording.threads[self.followed.thread]
        if waiting := next((each for each in threads if during(each.waits, time, time + 1)), None):
            return waiting
        return max(threads, key=lambda thread: thread.last_launch_before(time))

    @cached_property
    def calls(self) -> list[Span]:
        """The calls that the host is inside, outermost first."""
        span = self.thread.span_at(self.time)
        return span.stack if span else []

    @property
    def wait(self) -> Span | None:
        return next((span for span in self.calls if span.awaited), None)

    @cached_property
    def queues(self) -> list[QueueState]:
        """Each stream that has work during this step."""
        queues = []
        for stream in streams_between(self.recording, self.step.begin, self.step.end):
            track = self.recording.tracks[stream]
            tail = bisect_right(track.enqueued, self.time)
            head = min(tail, bisect_right(track.ends, self.time))
            first = self.recording.op(stream, head) if head < tail else None
            running = first if first and self._has_started(first) else None
            queues.append(QueueState(stream, track.title, track.kind, head, tail, running))
        return queues

    def _has_started(self, first_in_queue: Op) -> bool:
        if first_in_queue.start == NEVER:
            return not self.has_faulted
        return first_in_queue.start <= self.time

    @property
    def depth(self) -> int:
        return sum(queue.depth for queue in self.queues)

    @property
    def n_ahead_of_copy(self) -> int:
        """Operations that have to finish before the copy that the host wants can start."""
        copy_enqueued = self.step.copy.enqueued if self.step.copy else self.time
        n_ahead = 0
        for queue in self.queues:
            before_copy = bisect_left(self.recording.tracks[queue.stream].enqueued, copy_enqueued)
            n_ahead += max(0, min(queue.tail, before_copy) - queue.head)
        return n_ahead

    @property
    def faulty_op(self) -> Op | None:
        fault = self.recording.fault
        return self.recording.op_before(fault.place) if fault and fault.is_exact else None

    @property
    def has_faulted(self) -> bool:
        fault, op = self.recording.fault, self.faulty_op
        return fault is not None and min(fault.time, op.end if op else NEVER) <= self.time

    @cached_property
    def buffer(self) -> tuple[BufferState, int | None]:
        """Its state, and the number of the token whose result it holds or is getting."""
        wanted = self.step.copy
        copy = wanted if wanted and wanted.start <= self.time else self._last_download()
        if copy is None:
            return BufferState.EMPTY, None
        number = token_number(self.recording, copy.leads_to, copy.enqueued)
        if self.time < copy.end:
            return BufferState.IN_FLIGHT, number
        return BufferState.READY if copy is wanted else BufferState.STALE, number

    def _last_download(self) -> Op | None:
        recording, found = self.recording, []
        since = recording.switches.latest(self.time)  # new switches come with a new buffer
        for stream, track in enumerate(recording.tracks):
            if track.name == DRAFT_STREAM or not (
                recording.guesses or any(q.stream == stream for q in self.queues)
            ):
                continue
            n_started = bisect_right(track.starts, self.time)
            for i in reversed(range(max(0, n_started - _COPY_SEARCH), n_started)):
                if recording.table[track.ops[i]].kind == "download":
                    found.append(recording.op(stream, i))
                    break
        found = [op for op in found if not since or op.enqueued >= since.time]
        return max(found, key=lambda op: op.start, default=None)


def streams_between(recording: Recording, begin: int, end: int) -> list[int]:
    """Those that have work queued or running. If none has, the one that had some last."""
    ends = {i: bisect_left(track.enqueued, max(end, begin + 1)) for i, track in enumerate(recording.tracks)}
    working = [i for i, n in ends.items() if bisect_left(recording.tracks[i].ends, begin) < n]
    used = [i for i, n in ends.items() if n]
    return working or sorted(used, key=lambda i: recording.tracks[i].enqueued[ends[i] - 1])[-1:]
