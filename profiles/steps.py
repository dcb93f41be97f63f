"""Cuts a profile into steps: by its own annotations, or else from one wait to the next."""

import re
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from streamscope.profiles.events import HostEvent
from streamscope.tracing.records import StepBegan

PROFILER_STEP = re.compile(r"ProfilerStep#\d+")
_START_UP_NS = 1_000_000


class Range(NamedTuple):
    begin: int
    end: int
    name: str


def find_steps(
    annotations: list[HostEvent], launches: list[int], waits: list[HostEvent], activity: range
) -> list[StepBegan]:
    """`annotations` and `waits` are the main thread's. `launches` are when work was queued, in order.

    `activity` runs from the first launch, wait or operation to the beginning of the last launch or wait.
    """
    if ranges := _marked_steps(annotations) or _annotated_steps(annotations, launches):
        steps = [StepBegan(each.begin, 0, name=each.name) for each in ranges]
        if activity.start < ranges[0].begin:
            steps.insert(0, StepBegan(0, 0, name="before the first step", is_partial=True))
        if activity.stop > ranges[-1].end:
            steps.append(StepBegan(ranges[-1].end, 0, name="after the last step", is_partial=True))
        return steps
    steps = [StepBegan(0, 0)]
    if activity.start > _START_UP_NS:
        steps = [StepBegan(0, 0, name="start-up", is_partial=True), StepBegan(activity.start, 0)]
    # Waits with no launch between them, such as the two in `.cpu()`, end the same step.
    next_waits = [*(wait.begin for wait in waits[1:]), activity.stop]
    for wait, until in zip(waits, next_waits, strict=False):
        if _count(launches, wait.end, until) > 0:
            steps.append(StepBegan(wait.end, 0))
    return steps


def _count(times: list[int], begin: int, end: int) -> int:
    return bisect_left(times, end) - bisect_left(times, begin)


def _marked_steps(annotations: list[HostEvent]) -> list[Range]:
    """The profiler can list one step twice."""
    marks = {each.name: Range(each.begin, each.end, each.name) for each in annotations if each.kind == "step"}
    return sorted(marks.values())


def _annotated_steps(annotations: list[HostEvent], launches: list[int]) -> list[Range]:
    """The outermost annotations that hold most of the launches, several if there are such."""
    levels: dict[int, list[Range]] = defaultdict(list)
    open_until: list[int] = []
    for each in sorted(annotations, key=lambda each: (each.begin, -each.end)):
        while open_until and open_until[-1] < each.end:
            open_until.pop()
        if _count(launches, each.begin, each.end):
            levels[len(open_until)].append(Range(each.begin, each.end, each.name))
        open_until.append(each.end)
    full = [
        ranges
        for _, ranges in sorted(levels.items())
        if 2 * sum(_count(launches, begin, end) for begin, end, _ in ranges) > len(launches)
    ]
    ranges = next((each for each in full if len(each) > 1), full[0] if full else [])
    # In forward, backward, forward, backward, a step begins wherever the first name comes again.
    again = [each for each in ranges if _stem(each.name) == _stem(ranges[0].name)]
    return [*again[:-1], again[-1]._replace(end=ranges[-1].end)] if len(again) > 1 else ranges


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)
