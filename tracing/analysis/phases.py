"""A step as the story that a viewer follows: enqueue, wait, copy and sample."""

from itertools import pairwise
from typing import NamedTuple

from streamscope.tracing.analysis.steps import Step
from streamscope.tracing.track import NEVER

_BLOCKING_COPIES = ("pageable copy", "blocking copy")


class Phase(NamedTuple):
    name: str  # enqueue, work, wait, copy or sample; or drain, which is no part of the loop
    begin: int
    end: int

    @property
    def duration(self) -> int:
        return self.end - self.begin


def phases(step: Step) -> list[Phase]:
    """Back to back, from the step's beginning to its end."""
    drain = next((span.begin for span in step.spans if span.name == "drain"), NEVER)
    spans = [span for span in step.spans if span.begin < drain]
    enqueued = max((span.end for span in spans if span.name == "decode"), default=step.begin)
    has_model = bool(step.recording.passes)
    if not has_model:  # a script with no model launches for itself
        enqueued = max((op.enqueued + op.cost for op in step.ops), default=step.begin)
    enqueued = min([enqueued, *(span.begin for span in spans if span.name in _BLOCKING_COPIES)])
    waited = max((span.end for span in spans if span.awaited), default=step.begin)
    work = next(((span.begin, span.end) for span in spans if span.name == "other_work"), (NEVER, NEVER))
    copy = (step.copy.start, step.copy.end) if step.copy and step.copy.start < drain else (NEVER, NEVER)
    wait_ends = min(waited, copy[0])

    def name_at(time: int) -> str:
        if time >= drain:
            return "drain"
        if copy[0] <= time < copy[1]:
            return "copy"
        if time < enqueued or (work[0] != NEVER and time < work[0]):
            return "enqueue"
        if work[0] <= time < work[1]:
            return "work"
        if time < wait_ends:
            return "wait"
        return "sample" if has_model else "work"

    edges = {edge for edge in (enqueued, wait_ends, *work, *copy, drain) if step.begin < edge < step.end}
    result: list[Phase] = []
    for begin, end in pairwise([step.begin, *sorted(edges), step.end]):
        name = name_at(begin)
        if result and result[-1].name == name:
            begin = result.pop().begin
        result.append(Phase(name, begin, end))
    return result
