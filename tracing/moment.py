"""The state of a run at one instant: what the host is in, what is queued, what the host buffer holds."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Self

from streamscope.tracing.recording import NEVER, Op, Recording, Span
from streamscope.tracing.steps import WAITS, Step


class OpState(Enum):
    UNSENT = "not enqueued yet"
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"


class BufferState(Enum):
    EMPTY = "empty"
    STALE = "stale"
    IN_FLIGHT = "in flight"
    READY = "ready"


@dataclass(frozen=True)
class Moment:
    recording: Recording
    step: Step
    time: int

    @classmethod
    def within(cls, recording: Recording, step: Step, time: int) -> Self:
        return cls(recording, step, max(step.begin, min(time, step.end)))

    @cached_property
    def calls(self) -> list[Span]:
        """The calls that the host is inside, outermost first."""
        return [span for span in self.step.spans if span.begin <= self.time < span.end]

    @property
    def wait(self) -> Span | None:
        return next((span for span in self.calls if span.name in WAITS), None)

    @cached_property
    def ops(self) -> list[tuple[Op, OpState]]:
        """Each of the step's operations, in stream order."""
        states = []
        before = None
        for op in self.step.ops:
            states.append((op, self._state(op, before)))
            before = op
        return states

    def count(self, state: OpState) -> int:
        return sum(each is state for _, each in self.ops)

    @property
    def running(self) -> Op | None:
        return next((op for op, state in self.ops if state is OpState.RUNNING), None)

    @property
    def ahead_of_copy(self) -> int:
        """Operations that the stream has to finish before the copy can start."""
        waiting = (OpState.QUEUED, OpState.RUNNING)
        return sum(state in waiting and op is not self.step.copy for op, state in self.ops)

    @property
    def buffer(self) -> BufferState:
        copy = self.step.copy
        if copy and copy.start <= self.time:
            return BufferState.READY if copy.end <= self.time else BufferState.IN_FLIGHT
        return BufferState.STALE if self.step.number else BufferState.EMPTY

    def _state(self, op: Op, before: Op | None) -> OpState:
        if self.time < op.enqueued:
            return OpState.UNSENT
        if op.end <= self.time:
            return OpState.DONE
        if op.start == NEVER:  # no times yet, so it is running only by inference: it is first in its queue
            is_first = before is None or before.stream != op.stream or before.end <= self.time
            return OpState.RUNNING if is_first else OpState.QUEUED
        return OpState.RUNNING if op.start <= self.time else OpState.QUEUED
