"""Where a stretch of time went: on the host, on the device, and in the queue between them."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, Self

from streamscope.analysis.callers import CallPath, path_of
from streamscope.analysis.intervals import WORTH_SAYING, event_part, launch_part
from streamscope.analysis.phases import Stretch, stretches, time_in_phases
from streamscope.analysis.steps import Step
from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import EventCost, OpInfo
from streamscope.tracing.track import NEVER

KernelUse = tuple[str, str]  # a kernel, and what the model uses it for

IDLE, NOT_IN_FILE = "idle", "not in the file"

# Why no stream was working
BETWEEN_OPERATIONS = "between queued operations"
BETWEEN_STREAMS = "passing from one stream to another"
UNEXPLAINED = "probably on work that is not in the file"
TRACING = "tracing held up the run"
_CAUSES = {
    "enqueue": "the host was still launching",
    "wait": "the host was leaving a wait",
    "copy": "the host was leaving a wait",
    "sample": "the host was sampling",
    "work": "the host was doing other work",
    "other": "the host was between calls",
}
LAUNCHING, WORKING = _CAUSES["enqueue"], _CAUSES["work"]


def _totals() -> dict[Any, Any]:
    return defaultdict(int)


@dataclass
class Breakdown:
    """Times are in nanoseconds. Every field adds up over steps, but for the two largest values."""

    n_steps: int = 0
    n_tokens: int = 0  # that the steps gave; of a prompt, that it had
    n_prompts: int = 0
    duration: int = 0

    # The host. Each of the first two adds up to the duration, but `calls` is summed over threads.
    calls: dict[CallPath, int] = field(default_factory=_totals)  # without the calls inside
    phases: dict[str, int] = field(default_factory=_totals)
    # By the kernel that ran, or IDLE.
    waits: dict[tuple[CallPath, str], float] = field(default_factory=_totals)
    in_decode: int = 0  # with any wait inside it
    n_waits: dict[CallPath, int] = field(default_factory=_totals)
    reads: dict[str, int] = field(default_factory=_totals)

    # The device. `busy` and `idle` add up to the duration.
    busy: int = 0
    idle: dict[str, int] = field(default_factory=_totals)
    # Of `busy`, on `cuda`: what may be launches on an empty queue, and the events. See `intervals.py`.
    in_launches: int = 0
    in_events: int = 0
    n_on_empty_queue: int = 0
    n_timed_together: int = 0  # kernels that have no time of their own
    # Of the idle time during other work, by the name and the kind of the host's call.
    idle_in: dict[tuple[str, str], int] = field(default_factory=_totals)
    streams: dict[str, int] = field(default_factory=_totals)
    stages: dict[str, int] = field(default_factory=_totals)  # those of the streams that are stages
    runs: dict[KernelUse, int] = field(default_factory=_totals)
    times: dict[KernelUse, int] = field(default_factory=_totals)
    bytes: dict[KernelUse, int] = field(default_factory=_totals)
    flops: dict[KernelUse, int] = field(default_factory=_totals)

    # The queue
    n_ops: int = 0
    n_launches: int = 0
    launch_time: int = 0
    n_started: int = 0
    delay: int = 0
    depth_time: int = 0  # the depth, integrated
    depth_at_return: int = 0  # from `decode`
    max_delay: int = 0
    max_depth: int = 0

    def __iadd__(self, other: "Breakdown") -> Self:
        for name in (each.name for each in fields(self)):
            ours, theirs = getattr(self, name), getattr(other, name)
            if isinstance(ours, dict):
                for key, value in theirs.items():
                    ours[key] += value
            else:
                setattr(self, name, max(ours, theirs) if name.startswith("max_") else ours + theirs)
        return self

    def share(self, time: float) -> float:
        return time / max(1, self.duration)

    @property
    def least_busy(self) -> int:
        return max(0, self.busy - self.in_launches - self.in_events)

    @property
    def busy_is_upper_bound(self) -> bool:
        return self.share(self.busy - self.least_busy) > WORTH_SAYING

    @property
    def in_tracing(self) -> int:
        return self.idle.get(TRACING, 0) + self.in_events

    @property
    def tokens_per_s(self) -> float:
        return self.n_tokens * 1e9 / max(1, self.duration)

    @property
    def bandwidth(self) -> float:
        """In GB/s, over the whole duration."""
        return sum(self.bytes.values()) / max(1, self.duration)


def by_kernel(values: dict[KernelUse, int]) -> Counter[str]:
    totals = Counter[str]()
    for (kernel, _), value in values.items():
        totals[kernel] += value
    return totals


@lru_cache(maxsize=4096)
def _use_of(info: OpInfo) -> KernelUse:
    if info.kernel:
        return info.kernel_name, info.operator or info.name
    return "memset" if info.kind == "memset" else "copy", info.title


def breakdown(step: Step, *, with_calls: bool = True) -> Breakdown:
    """`calls` takes the longest to work out, in a profile by far."""
    recording, enqueued = step.recording, step.ops
    result = Breakdown(1, step.n_prompt_tokens or len(step.tokens), step.n_prompt_tokens > 0, step.duration)
    phases = stretches(step)
    result.phases.update(time_in_phases(phases))
    waits = [span for thread in recording.threads for span in during(thread.waits, step.begin - 1, step.end)]
    paths = {span: path_of(span) for span in waits}
    for state, time in _states(result, step, phases, waits).items():
        _add_state(result, recording, state, time, paths)
    for span in step.waits:
        result.n_waits[paths[span]] += 1
    if with_calls:
        _add_calls(result, step)
    for span in during(recording.host.phases, step.begin, step.end):
        if span.kind == "enqueue":
            result.in_decode += min(span.end, step.end) - max(span.begin, step.begin)
            if span.begin >= step.begin and span.end <= step.end:
                result.depth_at_return = recording.depth_at(span.end)

    _add_operations(result, step)
    if recording.info and recording.info.event_cost:
        _add_events(result, step, recording.info.event_cost)
    launched = zip(enqueued, map(recording.launch_time, enqueued), strict=True)
    delays = [op.start - time for op, time in launched if op.start != NEVER and time is not None]
    result.n_ops, result.n_started = sum(op.info.n_kernels for op in enqueued), len(delays)
    result.delay, result.max_delay = sum(delays), max(delays, default=0)
    result.n_launches = sum(op.info.n_launches for op in enqueued if op.cost)
    result.launch_time = sum(op.cost for op in enqueued)
    if read := step.read:
        result.reads[read.freshness] += 1
    return result


def _add_operations(result: Breakdown, step: Step) -> None:
    """Each counts in the step in which it starts. A whole pass is too long for that, and is shared out."""
    for op in step.running:
        part: float = op.start >= step.begin
        if op.info.n_kernels > 1:
            part = (min(op.end, step.end) - max(op.start, step.begin)) / max(1, op.duration)
            result.n_timed_together += op.info.n_kernels
        if part and op.info.kind != "wait":
            use = _use_of(op.info)
            result.runs[use] += op.info.n_kernels if op.start >= step.begin else 0
            result.times[use] += round(part * op.duration)
            result.bytes[use] += round(part * op.bytes)
            result.flops[use] += round(part * op.flops)


def _add_events(result: Breakdown, step: Step, cost: EventCost) -> None:
    n_queued = 0  # of the operations with a pair of events of their own
    for op in (each for each in step.running if each.start >= step.begin):
        result.in_launches += (launch := launch_part(step.recording, op))
        result.in_events += event_part(step.recording, op)
        result.n_on_empty_queue += launch > 0
        n_queued += op.cost > 0 and not launch
    # An idle GPU also waited while the host recorded two events. A busy one has an event in each gap.
    estimates = {
        LAUNCHING: 2 * cost.host * result.n_on_empty_queue,
        BETWEEN_OPERATIONS: cost.device * n_queued,
    }
    for cause, estimate in estimates.items():
        if time := min(result.idle.get(cause, 0), estimate):
            result.idle[cause] -= time
            result.idle[TRACING] += time


def _add_calls(result: Breakdown, step: Step) -> None:
    recording = step.recording
    for thread in recording.launching_threads:  # others may sit in one call for the whole run
        first, last = bisect_right(thread.times, step.begin), bisect_left(thread.times, step.end)
        spans = [thread.span_at(step.begin), *thread.spans[first:last]]
        times: dict[Span | None, int] = defaultdict(int)
        for span, (begin, end) in zip(
            spans, pairwise([step.begin, *thread.times[first:last], step.end]), strict=True
        ):
            times[span] += end - begin
        for span, time in times.items():
            path = path_of(span)
            if time and (path or thread is recording.host):
                result.calls[path] += time


_BLOCK, _WAKE, _PHASE, _ENQUEUE, _START, _END, _LAUNCHING, _UNEXPLAINED, _COLLECTING = range(9)

# The host's waits and its phase; each working stream and its kernel; and if none works, why not.
_State = tuple[tuple[Span, ...], Stretch, tuple[tuple[int, str], ...], str]


def _changes(step: Step, phases: list[Stretch], waits: list[Span]) -> list[tuple[int, int, Any]]:
    """Each as its time, its kind, and what it concerns."""
    changes: list[tuple[int, int, Any]] = [(op.enqueued, _ENQUEUE, op) for op in step.ops]
    changes += [(each.begin, _PHASE, each) for each in phases]
    for span in waits:
        changes += (span.begin, _BLOCK, span), (span.end, _WAKE, span)
    for op in step.running:
        changes += (op.start, _START, op), (op.end, _END, op)
    # A launch on a GPU takes longer than many kernels. Until its call returns, the device waits for it.
    has_slow_launches = step.recording.predicted_for or any(each.launches for each in step.recording.threads)
    for op in step.ops if has_slow_launches else []:
        if op.cost and op.start > op.enqueued:
            changes += (op.enqueued, _LAUNCHING, 1), (min(op.start, op.enqueued + op.cost), _LAUNCHING, -1)
    for begin, end in step.recording.collections_in(step.begin, step.end):
        changes += (begin, _COLLECTING, 1), (end, _COLLECTING, -1)
    for begin, end in step.recording.unexplained_in(step.begin, step.end):
        changes += (begin, _UNEXPLAINED, True), (end, _UNEXPLAINED, False)
    changes.sort(key=itemgetter(0))
    changes[bisect_left(changes, step.end, key=itemgetter(0)) :] = [(step.end, _UNEXPLAINED, False)]
    return changes


def _states(result: Breakdown, step: Step, phases: list[Stretch], waits: list[Span]) -> dict[_State, int]:
    """Walk from each change on the host or a stream to the next, and total the time in each state.

    The queue's depth would make every state different, so it goes straight into `result`.
    """
    totals: dict[_State, int] = defaultdict(int)
    working: dict[tuple[int, int], tuple[int, str]] = {}
    blocked: tuple[Span, ...] = ()
    now, stretch, is_unexplained = step.begin, phases[0], False
    n_waiting, n_launching, n_collecting, depth = 0, 0, 0, step.recording.depth_at(step.begin - 1)
    for time, change, what in _changes(step, phases, waits):
        if time > now:
            if working:
                why_idle = ""
            elif is_unexplained:
                why_idle = UNEXPLAINED
            elif n_waiting:
                why_idle = BETWEEN_STREAMS
            else:
                is_queued = depth > (0 if blocked else n_launching)
                why_idle = BETWEEN_OPERATIONS if is_queued else _CAUSES[stretch.phase]
                if n_collecting and why_idle not in (BETWEEN_OPERATIONS, WORKING):  # those need no GIL
                    why_idle = TRACING
            totals[blocked, stretch, tuple(working.values()), why_idle] += time - now
            result.depth_time += depth * (time - now)
            if depth > result.max_depth:
                result.max_depth = depth
            now = time
        if change == _ENQUEUE:
            depth += 1
        elif change == _START:
            if what.info.kind == "wait":
                n_waiting += 1
            else:
                working[what.stream, what.number] = what.stream, _use_of(what.info)[0]
        elif change == _END:
            depth -= 1
            if what.info.kind == "wait":
                n_waiting -= 1
            else:
                del working[what.stream, what.number]
        elif change == _LAUNCHING:
            n_launching += what
        elif change == _COLLECTING:
            n_collecting += what
        elif change == _PHASE:
            stretch = what
        elif change == _UNEXPLAINED:
            is_unexplained = what
        else:
            blocked = (
                (*blocked, what) if change == _BLOCK else tuple(each for each in blocked if each is not what)
            )
    return totals


def _add_state(
    result: Breakdown, recording: Recording, state: _State, time: int, paths: dict[Span, CallPath]
) -> None:
    blocked, stretch, working, why_idle = state
    for track in (recording.tracks[stream] for stream in dict(working)):
        result.streams[track.title] += time
        if track.kind == "stage":
            result.stages[track.name] += time
    if working:
        result.busy += time
    else:
        result.idle[why_idle] += time
    if why_idle == WORKING:
        result.idle_in[main_call(recording, stretch)] += time
    kernels = [kernel for _, kernel in working] or [NOT_IN_FILE if why_idle == UNEXPLAINED else IDLE]
    for span in blocked:
        for kernel in kernels:
            result.waits[paths[span], kernel] += time / len(kernels)


def main_call(recording: Recording, stretch: Stretch) -> tuple[str, str]:
    """The name and the kind of the innermost call that takes up most of the stretch."""
    for thread in reversed(recording.launching_threads):  # the main thread waits while autograd's works
        span = thread.span_at((stretch.begin + stretch.end) // 2)
        for each in reversed(span.stack) if span else []:
            is_cuda = each.kind in ("api", "launch")
            overlap = min(each.end, stretch.end) - max(each.begin, stretch.begin)
            if each.kind not in ("step", "library") and overlap * (4 if is_cuda else 2) > stretch.duration:
                # Of operators that call each other, the tables name the outermost.
                return path_of(each)[-1] if each.kind == "operator" else each.name, each.kind
    return "", ""
