"""Sorts the host's time into phases. The screen plays them, and the report adds them up."""

from collections import Counter
from typing import NamedTuple

from streamscope.analysis.steps import Step
from streamscope.analysis.waits import Wait
from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.track import NEVER

PHASES = {
    "enqueue": "in decode(), putting the work on the stream",
    "wait": "blocked, while the kernels run",
    "copy": "blocked, while the result is copied",
    "sample": "choosing the token",
    "work": "the host's other work",
    "other": "reading the result, and the rest of the loop",
}
# In a program with no `decode`, the host is enqueueing for as long as its launches follow each other
# within this. The time between them is that of Python and torch, which is part of what a launch costs.
_LONGEST_PAUSE_NS = 1_000_000
SLOW_CALL_NS = 10_000_000  # a launch that takes this long is doing something else, such as loading code


class Stretch(NamedTuple):
    """Time in one phase, without a break. A host that waits after every launch has hundreds for a token."""

    phase: str
    begin: int
    end: int

    @property
    def duration(self) -> int:
        return self.end - self.begin


def phase_of(span: Span | None) -> str:
    """The phase of a host that is in this call. A wait is a wait even inside `decode`."""
    if span and span.awaited:
        return "wait"
    kind = span.stack[0].kind if span else None
    return kind if kind in PHASES else "other"


def stretches(step: Step) -> list[Stretch]:
    """Back to back, from the step's beginning to its end."""
    times = _intervals(step)
    changes = sorted(
        (time, change, phase)
        for phase, of_phase in times.items()
        for interval in of_phase
        if interval[0] < interval[1]
        for time, change in zip(interval, (1, -1), strict=True)
    )
    # Our own loops mark their work, so what is left of them is only the moments between the calls.
    rest = "other" if step.recording.loops or step.recording.host.phases or step.position else "work"
    n_open, now, result = dict.fromkeys(times, 0), step.begin, list[Stretch]()
    for time, change, changed in [*changes, (step.end, 0, "wait")]:
        if (time := min(time, step.end)) > now:
            phase = next((phase for phase, n in n_open.items() if n > 0), rest)
            begin = result.pop().begin if result and result[-1].phase == phase else now
            result.append(Stretch(phase, begin, now := time))
        n_open[changed] += change
    return result or [Stretch(rest, step.begin, step.end)]


def _intervals(step: Step) -> dict[str, list[tuple[int, int]]]:
    """They overlap, also between threads. The host is in the first of these phases that applies."""
    times = {phase: list[tuple[int, int]]() for phase in ("copy", "wait", "sample", "work", "enqueue")}
    recording, launches = step.recording, []
    results = [op for op in step.running if op.info.kind == "download"] if recording.passes else []
    around = step.begin - _LONGEST_PAUSE_NS, step.end + _LONGEST_PAUSE_NS
    for thread in recording.launching_threads:
        for wait in (Wait(recording, span) for span in during(thread.waits, *around)):
            times["wait"].append((wait.span.begin, wait.end))
            times["copy"] += [(max(op.start, wait.span.begin), min(op.end, wait.end)) for op in results]
            if not recording.passes:
                times["copy"].append(wait.moving)
        for span in during(thread.phases, *around):
            times[span.kind].append((span.begin, span.end))
        launches += [(span.begin, span.end) for span in during(thread.launches, *around)]
    launches = [(begin, end) for begin, end in launches if end - begin < SLOW_CALL_NS]
    if launches and (step.ops or any(begin < step.end and step.begin < end for begin, end in launches)):
        times["enqueue"] += _joined(sorted(launches + times["wait"]))
    elif step.position and not recording.passes:  # a lesson's loop with no model launches for itself
        times["enqueue"] += [(op.enqueued, op.enqueued + op.cost) for op in step.ops]
    return times


def _joined(calls: list[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    since, until = calls[0]
    for begin, end in calls:
        if begin - until > _LONGEST_PAUSE_NS:
            runs.append((since, until))
            since = begin
        if end > until:
            until = end
    return [*runs, (since, until)]


def time_in_phases(of_step: list[Stretch], until: int = NEVER) -> Counter[str]:
    """In the order in which the phases begin."""
    totals = Counter[str]()
    for phase, begin, end in of_step:
        if begin < until:
            totals[phase] += min(end, until) - begin
    return totals
