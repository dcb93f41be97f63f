"""A step is one turn of the generation loop: from one `decode` to the next. Step 0 is the prompt."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from streamscope.tracing.recording import NEVER, Op, Recording, Span

WAITS = ("synchronize", "event.synchronize")


class HostTime(NamedTuple):
    """Where a step's time went, as the host lived it. The parts add up to the whole."""

    enqueue: float
    wait: float  # for kernels
    copy: float  # the part of the waiting during which the results were being copied
    sample: float
    other: float


@dataclass(frozen=True)
class Step:
    number: int
    decode: Span
    end: int  # a hold is no part of any step
    spans: list[Span]
    ops: list[Op]

    @property
    def begin(self) -> int:
        return self.decode.begin

    @cached_property
    def copy(self) -> Op | None:
        """The copy that brings this step's results to the host."""
        return next((op for op in reversed(self.ops) if op.info.kind == "download"), None)

    @cached_property
    def bytes(self) -> int:
        return sum(op.bytes for op in self.ops)

    def host_time(self, until: int = NEVER) -> HostTime:
        until = min(until, self.end)

        def overlap(span: Span, begin: int = 0, end: int = NEVER) -> int:
            return max(0, min(span.end, end, until) - max(span.begin, begin))

        waits = [span for span in self.spans if span.name in WAITS]
        waiting = sum(map(overlap, waits))
        copy = sum(overlap(span, self.copy.start, self.copy.end) for span in waits) if self.copy else 0
        enqueue = overlap(self.decode) - sum(overlap(span, self.begin, self.decode.end) for span in waits)
        sample = sum(overlap(span) for span in self.spans if span.name == "sample")
        return HostTime(
            enqueue, waiting - copy, copy, sample, until - self.begin - enqueue - waiting - sample
        )


def step(recording: Recording, number: int) -> Step:
    """A step as far as it is known. Its end is NEVER while it is still going on."""
    decode = recording.decodes[number]
    if number + 1 < len(recording.decodes):
        end = recording.decodes[number + 1].begin
    else:
        end = recording.stopped.time if recording.stopped else NEVER
    spans = recording.spans_begun(decode.begin, end)
    end = next((span.begin for span in spans if span.name == "hold"), end)
    return Step(
        number, decode, end, [s for s in spans if s.begin < end], recording.ops_enqueued(decode.begin, end)
    )


def step_number_at(recording: Recording, time: int) -> int:
    return max(0, bisect_right(recording.decodes, time, key=attrgetter("begin")) - 1)
