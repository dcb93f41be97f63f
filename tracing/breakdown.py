"""Where a stretch of time went: on the host, on the device, and in the queue between them."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields
from operator import itemgetter
from typing import Any, Self

from streamscope.tracing.recording import Recording, Span
from streamscope.tracing.steps import Step
from streamscope.tracing.track import NEVER, Op

Path = tuple[str, ...]  # a call and those around it, outermost first; empty for the loop's own code
Job = tuple[str, str]  # a kernel, and what the model uses it for

PHASES = ("enqueue", "wait", "copy", "sample", "work", "other")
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


def _counter() -> Any:
    return field(default_factory=lambda: defaultdict(int))


@dataclass
class Breakdown:
    """Times are in nanoseconds. Every field adds up over steps, but for the two largest values."""

    n_steps: int = 0
    n_tokens: int = 0  # that the model took in
    duration: int = 0

    # The host. Each of the first two adds up to the duration.
    calls: dict[Path, int] = _counter()  # without the calls inside
    phases: dict[str, int] = _counter()
    waits: dict[tuple[Path, str], float] = _counter()  # by the kernel that ran meanwhile, or IDLE
    n_waits: dict[Path, int] = _counter()
    reads: dict[str, int] = _counter()

    # The device. `busy` and `idle` add up to the duration.
    busy: int = 0
    idle: dict[str, int] = _counter()
    streams: dict[str, int] = _counter()
    runs: dict[Job, int] = _counter()
    times: dict[Job, int] = _counter()
    bytes: dict[Job, int] = _counter()
    flops: dict[Job, int] = _counter()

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
    def bandwidth(self) -> float:
        """In GB/s, over the whole duration."""
        return sum(self.bytes.values()) / max(1, self.duration)


def by_kernel(values: dict[Job, int]) -> Counter[str]:
    totals = Counter[str]()
    for (kernel, _), value in values.items():
        totals[kernel] += value
    return totals


def kernel_of(op: Op) -> str:
    return op.info.kernel.removesuffix("_kernel") or "copy"


def phase_of(span: Span | None) -> str:
    if span is None:
        return "other"
    if span.awaited:
        return "wait"
    return {"decode": "enqueue", "sample": "sample", "other_work": "work"}.get(span.stack[0].name, "other")


def path_of(span: Span | None) -> Path:
    return tuple(each.name for each in span.stack) if span else ()


def breakdown(step: Step, until: int = NEVER) -> Breakdown:
    recording, end = step.recording, min(step.end, until)
    result = Breakdown(1, step.n_prompt_tokens or 1, end - step.begin)
    running, enqueued = recording.ops_running(step.begin, end), [op for op in step.ops if op.enqueued < end]
    _sweep(result, recording, step.begin, end, running, enqueued)

    for op in running:
        if op.start >= step.begin and op.info.kind != "wait":
            job = kernel_of(op), op.info.name if op.info.kernel else op.info.title
            result.runs[job] += 1
            result.times[job] += op.duration
            result.bytes[job] += op.bytes
            result.flops[job] += op.flops
    delays = [op.start - op.enqueued for op in enqueued if op.start != NEVER]
    result.n_ops, result.n_started = len(enqueued), len(delays)
    result.delay, result.max_delay = sum(delays), max(delays, default=0)
    result.n_launches = sum(op.cost > 0 for op in enqueued)
    result.launch_time = sum(op.cost for op in enqueued)
    for span in step.spans:
        if span.awaited and span.begin < end:
            result.n_waits[path_of(span)] += 1
        if span.name == "decode" and span.end <= end:
            result.depth_at_return = recording.depth_at(span.end)
    if (read := step.read) and read.time <= end:
        result.reads[read.freshness] += 1
    return result


_HOST, _ENQUEUE, _START, _END = range(4)


def _sweep(
    result: Breakdown, recording: Recording, begin: int, end: int, ran: list[Op], enqueued: list[Op]
) -> None:
    """Walk from each change on the host or a stream to the next, and book the time between them."""
    first, last = bisect_right(recording.host_times, begin), bisect_left(recording.host_times, end)
    changes: list[tuple[int, int, Any]] = [(begin, _HOST, recording.span_at(begin))]
    changes += [(recording.host_times[i], _HOST, recording.host_spans[i]) for i in range(first, last)]
    changes += [(op.enqueued, _ENQUEUE, op) for op in enqueued]
    for op in ran:
        changes += (max(op.start, begin), _START, op), (min(op.end, end), _END, op)
    changes.sort(key=itemgetter(0))

    working: dict[int, Op] = {}  # by stream
    n_waiting, depth, now = 0, recording.depth_at(begin - 1), begin
    path: Path = ()
    phase = "other"
    for time, change, what in [*changes, (end, _HOST, None)]:
        if (elapsed := time - now) > 0:
            now, is_copying = time, False
            for op in working.values():
                result.streams[recording.tracks[op.stream].name] += elapsed
                if phase == "wait":
                    result.waits[path, kernel_of(op)] += elapsed / len(working)
                    is_copying |= op.info.kind == "download"
            if working:
                result.busy += elapsed
            else:
                result.idle[
                    BETWEEN_STREAMS if n_waiting else BETWEEN_OPERATIONS if depth > 0 else _CAUSES[phase]
                ] += elapsed
                if phase == "wait":
                    result.waits[path, IDLE] += elapsed
            result.calls[path] += elapsed
            result.phases["copy" if is_copying else phase] += elapsed
            result.depth_time += max(0, depth) * elapsed
            result.max_depth = max(result.max_depth, depth)

        if change == _HOST:
            path, phase = path_of(what), phase_of(what)
        elif change == _ENQUEUE:
            depth += 1
        elif what.info.kind == "wait":
            n_waiting += 1 if change == _START else -1
        elif change == _START:
            working[what.stream] = what
        elif working.get(what.stream) is what:
            del working[what.stream]
        depth -= change == _END
