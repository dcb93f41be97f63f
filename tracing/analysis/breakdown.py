"""Where a stretch of time went: on the host, on the device, and in the queue between them."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import itemgetter
from typing import Any, Self

from streamscope.tracing.analysis.phases import Stretch, stretches, time_in_phases
from streamscope.tracing.analysis.steps import Step
from streamscope.tracing.recording import Recording, Span
from streamscope.tracing.records import OpInfo
from streamscope.tracing.track import NEVER

CallPath = tuple[str, ...]  # a call and those around it, outermost first; empty for the loop's own code
KernelUse = tuple[str, str]  # a kernel, and what the model uses it for

IDLE = "idle"

# Why no stream was working
BETWEEN_OPERATIONS = "between queued operations"
BETWEEN_STREAMS = "passing from one stream to another"
_CAUSES = {
    "enqueue": "the host was still launching",
    "wait": "the host was waking from a wait",
    "sample": "the host was sampling",
    "work": "the host was doing other work",
    "other": "the host was between calls",
}
LAUNCHING, WAKING, WORKING = _CAUSES["enqueue"], _CAUSES["wait"], _CAUSES["work"]


def _totals() -> dict[Any, Any]:
    return defaultdict(int)


@dataclass
class Breakdown:
    """Times are in nanoseconds. Every field adds up over steps, but for the two largest values."""

    n_steps: int = 0
    n_tokens: int = 0  # that the model took in
    duration: int = 0

    # The host. Each of the first two adds up to the duration.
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
    return (info.kernel_name, info.name) if info.kernel else ("copy", info.title)


def path_of(span: Span | None) -> CallPath:
    return tuple(each.name for each in span.stack) if span else ()


def breakdown(step: Step) -> Breakdown:
    recording, enqueued = step.recording, step.ops
    result = Breakdown(n_steps=1, n_tokens=step.n_prompt_tokens or 1, duration=step.end - step.begin)
    phases = stretches(step)
    result.phases.update(time_in_phases(phases))
    for state, time in _states(result, step, phases).items():
        _add_state(result, recording, state, time)

    for op in step.running:
        if op.start >= step.begin and op.info.kind != "wait":
            use = _use_of(op.info)
            result.runs[use] += 1
            result.times[use] += op.end - op.start
            result.bytes[use] += op.bytes
            result.flops[use] += op.flops
    delays = [op.start - op.enqueued for op in enqueued if op.start != NEVER]
    result.n_ops, result.n_started = len(enqueued), len(delays)
    result.delay, result.max_delay = sum(delays), max(delays, default=0)
    result.n_launches = sum(op.cost > 0 for op in enqueued)
    result.launch_time = sum(op.cost for op in enqueued)
    for span in step.spans:
        if span.awaited:
            result.n_waits[path_of(span)] += 1
        if span.kind == "enqueue" and span.end <= step.end:
            result.depth_at_return = recording.depth_at(span.end)
    if read := step.read:
        result.reads[read.freshness] += 1
    return result


_HOST, _PHASE, _ENQUEUE, _START, _END = range(5)

# The host's call and phase; each working stream and its kernel; whether one waits; whether work is queued.
_State = tuple[Span | None, str, tuple[tuple[int, str], ...], bool, bool]


def _states(result: Breakdown, step: Step, phases: list[Stretch]) -> dict[_State, int]:
    """Walk from each change on the host or a stream to the next, and total the time in each state.

    The queue's depth would make every state different, so it goes straight into `result`.
    """
    recording, begin, end = step.recording, step.begin, step.end
    first, last = bisect_right(recording.host_times, begin), bisect_left(recording.host_times, end)
    changes: list[tuple[int, int, Any]] = [(op.enqueued, _ENQUEUE, op) for op in step.ops]
    changes += [(recording.host_times[i], _HOST, recording.host_spans[i]) for i in range(first, last)]
    changes += [(each.begin, _PHASE, each.phase) for each in phases]
    for op in step.running:
        changes += (op.start, _START, op), (op.end, _END, op)
    changes.sort(key=itemgetter(0))
    changes[bisect_left(changes, end, key=itemgetter(0)) :] = [(end, _HOST, None)]

    totals: dict[_State, int] = defaultdict(int)
    working: dict[tuple[int, int], tuple[int, str]] = {}
    now, span, phase = begin, recording.span_at(begin), phases[0].phase
    n_waiting, depth = 0, recording.depth_at(begin - 1)
    for time, change, what in changes:
        if time > now:
            totals[span, phase, tuple(working.values()), n_waiting > 0, depth > 0] += time - now
            result.depth_time += depth * (time - now)
            if depth > result.max_depth:
                result.max_depth = depth
            now = time
        if change == _HOST:
            span = what
        elif change == _PHASE:
            phase = what
        elif change == _ENQUEUE:
            depth += 1
        elif change == _START:
            if what.info.kind == "wait":
                n_waiting += 1
            else:
                working[what.stream, what.number] = what.stream, what.info.kernel_name
        else:
            depth -= 1
            if what.info.kind == "wait":
                n_waiting -= 1
            else:
                del working[what.stream, what.number]
    return totals


def _add_state(result: Breakdown, recording: Recording, state: _State, time: int) -> None:
    span, phase, working, is_waiting, is_queued = state
    path = path_of(span)
    for track in (recording.tracks[stream] for stream, _ in working):
        result.streams[track.name] += time
        if track.kind == "stage":
            result.stages[track.name] += time
    if working:
        result.busy += time
    elif is_waiting:
        result.idle[BETWEEN_STREAMS] += time
    elif is_queued:
        result.idle[BETWEEN_OPERATIONS] += time
    else:
        result.idle[_CAUSES[phase]] += time
    if span and span.awaited:
        kernels = [kernel or "copy" for _, kernel in working] or [IDLE]
        for kernel in kernels:
            result.waits[path, kernel] += time / len(kernels)
    result.calls[path] += time
    if span and span.stack[0].kind == "enqueue":
        result.in_decode += time
