"""Sorts the host's time into phases. The screen plays them, and the report adds them up."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import chain, pairwise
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
    result: list[Stretch] = []
    for phase, begin, end in _of_our_loop(step) if step.recording.has_tokens else _of_a_program(step):
        if result and result[-1].phase == phase:
            begin = result.pop().begin
        result.append(Stretch(phase, begin, end))
    return result


def _of_our_loop(step: Step) -> Iterator[tuple[str, int, int]]:
    recording, times = step.recording, step.recording.host.times
    copies = [(op.start, op.end) for op in step.running if op.info.kind == "download"]
    # A script with no model has no `decode`, and launches for itself.
    launches = [] if recording.passes else sorted((op.enqueued, op.enqueued + op.cost) for op in step.ops)
    edges = {*times[bisect_right(times, step.begin) : bisect_left(times, step.end)]}
    edges.update(time for time in chain(*copies, *launches) if step.begin < time < step.end)
    for begin, end in pairwise([step.begin, *sorted(edges), step.end]):
        phase, n_launched = phase_of(recording.span_at(begin)), bisect_right(launches, (begin, NEVER))
        if phase == "wait" and any(start <= begin < finish for start, finish in copies):
            phase = "copy"
        elif phase == "other" and n_launched and begin < launches[n_launched - 1][1]:
            phase = "enqueue"
        yield phase, begin, end


def _of_a_program(step: Step) -> Iterator[tuple[str, int, int]]:
    """With several threads, the host is in the first of these phases that any of them is in."""
    times: dict[str, list[tuple[int, int]]] = {"copy": [], "wait": [], "enqueue": []}
    around = step.begin - _LONGEST_PAUSE_NS, step.end + _LONGEST_PAUSE_NS
    for thread in step.recording.launching_threads:
        for wait in (Wait(step.recording, span) for span in during(thread.waits, *around)):
            times["copy"].append(wait.moving)
            times["wait"].append((wait.span.begin, wait.end))
        launches = during(thread.launches, *around)
        times["enqueue"] += [
            (span.begin, span.end) for span in launches if span.end - span.begin < SLOW_CALL_NS
        ]
    if step.ops or any(begin < step.end and step.begin < end for begin, end in times["enqueue"]):
        times["enqueue"] = _joined(sorted(times["enqueue"] + times["wait"]))

    changes = sorted(
        (time, change, phase)
        for phase, of_phase in times.items()
        for interval in of_phase
        for time, change in zip(interval, (1, -1), strict=True)
    )
    n_open, now = dict.fromkeys(times, 0), step.begin
    for time, change, changed in [*changes, (step.end, 0, "wait")]:
        if (time := min(time, step.end)) > now or step.begin == step.end:
            yield next((phase for phase, n in n_open.items() if n > 0), "work"), now, max(now, time)
            now = max(now, time)
        n_open[changed] += change


def _joined(calls: list[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    since, until = calls[0] if calls else (0, 0)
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
