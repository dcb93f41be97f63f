"""Sorts the host's time into phases. The screen plays them, and the report adds them up."""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import chain, pairwise
from typing import NamedTuple

from streamscope.tracing.analysis.steps import Step
from streamscope.tracing.recording import Span
from streamscope.tracing.track import NEVER

PHASES = {
    "enqueue": "in decode(), putting the work on the stream",
    "wait": "blocked, while the kernels run",
    "copy": "blocked, while the result is copied",
    "sample": "choosing the token",
    "work": "the host's other work",
    "other": "reading the result, and the rest of the loop",
}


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
    recording, times = step.recording, step.recording.host_times
    copies = [(op.start, op.end) for op in step.running if op.info.kind == "download"]
    # A script with no model has no `decode`, and launches for itself.
    launches = [] if recording.passes else sorted((op.enqueued, op.enqueued + op.cost) for op in step.ops)
    edges = {*times[bisect_right(times, step.begin) : bisect_left(times, step.end)]}
    edges.update(time for time in chain(*copies, *launches) if step.begin < time < step.end)

    result: list[Stretch] = []
    for begin, end in pairwise([step.begin, *sorted(edges), step.end]):
        phase, n_launched = phase_of(recording.span_at(begin)), bisect_right(launches, (begin, NEVER))
        if phase == "wait" and any(start <= begin < finish for start, finish in copies):
            phase = "copy"
        elif phase == "other" and n_launched and begin < launches[n_launched - 1][1]:
            phase = "enqueue"
        if result and result[-1].phase == phase:
            begin = result.pop().begin
        result.append(Stretch(phase, begin, end))
    return result


def time_in_phases(of_step: list[Stretch], until: int = NEVER) -> Counter[str]:
    """In the order in which the phases begin."""
    totals = Counter[str]()
    for phase, begin, end in of_step:
        if begin < until:
            totals[phase] += min(end, until) - begin
    return totals
