"""A step as the story that a viewer follows: enqueue, wait, copy and sample."""

from itertools import groupby, pairwise
from typing import NamedTuple

from streamscope.tracing.steps import Step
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
    if not step.recording.passes:  # a script with no model launches for itself
        enqueued = max((op.enqueued + op.cost for op in step.ops), default=step.begin)
    enqueued = min([enqueued, *(span.begin for span in spans if span.name in _BLOCKING_COPIES)])
    waited = max((span.end for span in spans if span.awaited), default=step.begin)
    work = next(((span.begin, span.end) for span in spans if span.name == "other_work"), (NEVER, NEVER))
    copy = (step.copy.start, step.copy.end) if step.copy and step.copy.start < drain else (NEVER, NEVER)

    def name_at(time: int) -> str:
        if time >= drain:
            return "drain"
        if copy[0] <= time < copy[1]:
            return "copy"
        if time < enqueued or time < work[0] != NEVER:
            return "enqueue"
        if work[0] <= time < work[1]:
            return "work"
        return "wait" if time < min(waited, copy[0]) else "sample" if step.recording.passes else "work"

    inside = {
        edge for edge in (enqueued, min(waited, copy[0]), *work, *copy, drain) if step.begin < edge < step.end
    }
    pieces = pairwise([step.begin, *sorted(inside), step.end])
    groups = ((name, list(group)) for name, group in groupby(pieces, key=lambda piece: name_at(piece[0])))
    return [Phase(name, group[0][0], group[-1][1]) for name, group in groups]
