"""A run is a list of steps. A step is one turn of the host's loop, with its calls and its operations.

It may give no token, as in a training script; one, as in our own loops; or one for each sequence of a batch.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from streamscope.common.switches import SwitchValue
from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Guessed, Read, SequencePart, Token
from streamscope.tracing.track import NEVER, Op


@dataclass(frozen=True)
class Step:
    """One turn of the loop, with what the host and the streams did in it."""

    recording: Recording
    number: int  # from 0; its token is called number + 1
    begin: int
    end: int  # so far, unless it `is_over`
    is_over: bool
    position: int
    n_prompt_tokens: int
    name: str
    is_partial: bool

    @cached_property
    def spans(self) -> list[Span]:
        return self.recording.spans_begun(self.begin, self.end)

    @cached_property
    def ops(self) -> list[Op]:
        """What the host enqueued. If it runs ahead, that is the next token's work."""
        return self.recording.ops_enqueued(self.begin, self.end)

    @cached_property
    def running(self) -> list[Op]:
        """What the device worked on, whenever it was enqueued."""
        return self.recording.ops_running(self.begin, self.end)

    @cached_property
    def runs_ahead(self) -> bool:
        """Whether it enqueues the next token's work before it has its own token."""
        return not (self.recording.is_server or self.guessed) and any(
            op.leads_to > self.position for op in self.ops
        )

    @cached_property
    def copy(self) -> Op | None:
        """The copy that brings this step's token, or its logits, to the host."""
        if self.recording.is_server:  # it may be the step before's
            places = (place for span in self.spans for place in span.awaited if not span.parent)
            awaited = filter(None, map(self.recording.op_before, places))
            return next((op for op in awaited if op.info.kind == "download"), None)
        if not self.position:
            return None
        ops = self.ops
        if self.guessed:  # a draft's copies come first
            return next((op for op in reversed(ops) if op.info.kind == "download"), None)
        if self.samples_on_device and not self.n_prompt_tokens:  # the step before may have run ahead
            ops = step(self.recording, max(self.recording.first_step, self.number - 1)).ops + ops
        copies = (op for op in reversed(ops) if op.info.kind == "download" and op.leads_to == self.position)
        return next(copies, None)

    @cached_property
    def long_operation(self) -> int:
        """A duration that few of its operations exceed, to draw them against."""
        durations = sorted(op.duration for op in self.ops if op.info.kind != "wait")
        return max(1, durations[len(durations) * 97 // 100]) if durations else 1

    @property
    def is_timed_by_kernel(self) -> bool:
        """Of the pass that gives its token, which may have been enqueued a step earlier."""
        passes = self.recording.passes
        n = passes.count_at(self.end - 1)
        if self.recording.is_server or self.guessed:
            return not n or passes[n - 1].is_timed_by_kernel
        own = (
            each for each in passes[max(0, n - 2) : n][::-1] if each.position + each.n_tokens == self.position
        )
        return next((each.is_timed_by_kernel for each in own), True)

    @property
    def tokens(self) -> list[Token]:
        return self.recording.tokens.between(self.begin, self.end)

    @property
    def guessed(self) -> Guessed | None:
        return self.recording.guesses.first_between(self.begin, self.end)

    @property
    def batch(self) -> list[SequencePart]:
        """What the model took in, if that was of several sequences."""
        passes = self.recording.passes.between(self.begin, self.end)
        return [part for each in passes for part in each.sequences]

    @property
    def waits(self) -> list[Span]:
        """Those that begin in it, on any thread."""
        threads = self.recording.threads
        around = (span for thread in threads for span in during(thread.waits, self.begin - 1, self.end))
        return [span for span in around if span.begin >= self.begin]

    @property
    def work_on_device(self) -> tuple[int, int] | None:
        """When the device began and ended what this step enqueued on our one stream."""
        for track in self.recording.tracks:
            first, stop = bisect_left(track.enqueued, self.begin), bisect_left(track.enqueued, self.end)
            if first < stop:
                begin = track.starts[first] if first < len(track.starts) else NEVER
                return begin, track.ends[stop - 1] if stop <= len(track.ends) else NEVER
        return None

    @cached_property
    def on_device(self) -> "Step":
        """From when the work of the step before was done until its own was. A host that never waits is
        through its steps long before that, so only this says how long a step takes."""
        tracks = self.recording.tracks
        begin, end = (max([time, *(t.done_by(time) for t in tracks)]) for time in (self.begin, self.end))
        return self if (begin, end) == (self.begin, self.end) else replace(self, begin=begin, end=end)

    @property
    def duration(self) -> int:
        return self.end - self.begin

    @property
    def read(self) -> Read | None:
        return self.recording.reads.first_between(self.begin, self.end)

    @property
    def switches(self) -> dict[str, SwitchValue]:
        switched = self.recording.switches.latest(self.begin)
        return switched.switches if switched else {}

    @property
    def samples_on_device(self) -> bool:
        return self.switches.get("sample", "host") != "host"


def step(recording: Recording, number: int) -> Step:
    i = number - recording.first_step
    began = recording.steps[i]
    if i + 1 < len(recording.steps):
        end, is_over = recording.steps[i + 1].time, True
    elif stop := recording.stops.first_between(began.time):
        end, is_over = stop.time, True
    else:
        end, is_over = max(began.time, recording.horizon), False
    return Step(
        recording,
        number,
        began.time,
        end,
        is_over,
        began.position,
        began.n_prompt_tokens,
        began.name,
        began.is_partial,
    )


def step_numbers(recording: Recording) -> range:
    return range(recording.first_step, recording.first_step + len(recording.steps))


def all_steps(recording: Recording) -> Iterator[Step]:
    return (step(recording, number) for number in step_numbers(recording))


def step_number_at(recording: Recording, time: int) -> int:
    return recording.first_step + max(0, recording.steps.count_at(time) - 1)


def token_number(recording: Recording, position: int, time: int) -> int:
    """The number of the token at this position. It may come before or after the step at this time."""
    i = max(0, recording.steps.count_at(time) - 1)
    if recording.guesses:  # then steps are what is counted
        return recording.first_step + i + 1
    for earlier in range(i, max(-1, i - 8), -1):  # only a few batches can be in flight
        if recording.steps[earlier].position <= position:
            return recording.first_step + earlier + 1 + position - recording.steps[earlier].position
    return recording.first_step + i + 1
