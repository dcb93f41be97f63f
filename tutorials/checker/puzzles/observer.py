"""Watches what a learner's code asks of the device. All that it notes follows from order, not from timing."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from streamscope.analysis.causes import cause_of_call
from streamscope.emulator.gpu import gpu
from streamscope.emulator.install import install
from streamscope.emulator.queues import Mark, Work
from streamscope.emulator.races import TO_FIX, Clock, joined
from streamscope.tracing.records import CallKind, Place, Race, Record
from streamscope.tracing.script_lines import ScriptLines
from streamscope.tracing.script_recorder import ScriptRecorder
from streamscope.tutorials.checker.verdict import WrongAnswerError, require

_OUTSIDE = "the caller's line"  # in place of a line of the learner's
_QUERIES_THAT_SAY_NO = 1000  # so a loop that gives up sooner reads too early
_MOST_CALLS = 10_000
_TOLERANCE = 1e-4


class Queued(NamedTuple):
    """One operation in a stream."""

    work: Work
    call: str
    place: Mark
    host_clock: Clock  # what the host had waited for when it launched this
    time: int

    @property
    def kind(self) -> str:
        return self.work.info.kind

    def is_done_by(self, clock: Clock) -> bool:
        return clock.get(self.place.queue.order.number, 0) >= self.place.n_ops

    def may_overlap(self, other: "Queued") -> bool:
        return not (self.is_done_by(other.place.clock) or other.is_done_by(self.place.clock))


class Wait(NamedTuple):
    text: str  # the line, the call and the cause
    host_clock: Clock  # after it


class Attempt(NamedTuple):
    """A call that was meant to wait, whether it did or not."""

    line: str
    time: int
    marks: Sequence[Mark]  # none for an event that was never recorded


class Given:
    """A function that a puzzle hands to the learner. Its last operation stands for each call."""

    def __init__(self, observer: "Observer", function: Callable[..., Any]) -> None:
        self._observer, self._function = observer, function
        self._works: set[Work] = set()
        self.n_calls = 0

    def __call__(self, *arguments: Any) -> Any:
        self.n_calls += 1
        require(self.n_calls <= _MOST_CALLS, f"Your loop does not end: it made over {_MOST_CALLS:,} calls.")
        is_on_host = any(isinstance(each, torch.Tensor) and not each.is_cuda for each in arguments)
        require(not is_on_host, f"{self._observer.line}: this call needs its tensor on the device.")
        result = self._function(*arguments)
        self._works.add(self._observer.newest_work)
        return result

    @property
    def runs(self) -> list[Queued]:
        """A call that is captured runs once for each replay."""
        return [each for each in self._observer.queued if each.work in self._works]


class _LearnersLines(ScriptLines):
    def locate(self) -> tuple[str, str]:
        return super().locate()[0] or _OUTSIDE, ""


class Observer:
    """Making one puts our `torch.cuda` in the place of torch's, for the rest of the process."""

    def __init__(self, file: Path) -> None:
        self.queued: list[Queued] = []
        self.waits: list[Wait] = []
        self.newest_work: Work
        self.case = ""  # what the learner's function was given, in words
        self.made_up_ms: Callable[[Mark, Mark], float] | None = None  # the time between two events
        self._races: list[Race] = []
        self._attempts: list[Attempt] = []
        self._n_queries = Counter[Place]()
        self.records: list[Record] = []
        recorder = ScriptRecorder(self.records.extend, file).__enter__()
        recorder.lines = _LearnersLines(file, lambda name, lines: None)
        install(recorder, listener=self)
        vars(time).update(sleep=lambda _: None)  # it orders nothing, and a loop around query may call it

    @property
    def line(self) -> str:
        return gpu.recorder.lines.locate()[0]

    # For the emulator: see `emulator/listener.py`

    def on_launch(self, name: str, works: Sequence[Work], time: int) -> None:
        for work in works:
            self.newest_work = work
            if gpu.current not in gpu.captures:
                self.queued.append(Queued(work, name, gpu.current.mark(), gpu.host_clock, time))

    @contextmanager
    def around_wait(self, name: str, marks: Sequence[Mark], kind: CallKind, operator: str) -> Iterator[None]:
        """A wait for work that the host knows to be done is free, so it does not count."""
        before, line = gpu.host_clock, self.line
        if marks and line != _OUTSIDE:
            self._attempts.append(Attempt(line, gpu.recorder.now(), marks))
        yield
        if any(joined(before, mark.clock) != before for mark in marks):
            cause = cause_of_call(kind, operator)
            self.waits.append(Wait(f"{line}: {name} waits, because {cause.reason}.", gpu.host_clock))

    def on_unrecorded_event(self) -> None:
        self._attempts.append(Attempt(self.line, gpu.recorder.now(), ()))

    def on_race(self, race: Race) -> None:
        self._races.append(race)

    def is_reached(self, mark: Mark) -> bool:
        """As a slow device would answer, so that luck decides nothing. To ask again and again is to wait."""
        if mark.n_ops > gpu.host_clock.get(mark.queue.order.number, 0):
            self._n_queries[mark.place] += 1
            if self._n_queries[mark.place] <= _QUERIES_THAT_SAY_NO:
                return False
            gpu.wait("a loop around query", [mark])
        return True

    def elapsed_ms(self, start: Mark, end: Mark, measured_ms: float) -> float:
        return self.made_up_ms(start, end) if self.made_up_ms else measured_ms

    # For the judges

    def given(self, function: Callable[..., Any]) -> Given:
        return Given(self, function)

    def start(self, case: str = "") -> None:
        """Forget all so far, such as the making of a puzzle's tensors."""
        torch.cuda.synchronize()
        gpu.finish()
        for notes in (self.queued, self.waits, self._races, self._attempts):
            notes.clear()
        self._n_queries.clear()
        self.case = case

    @property
    def host_clock(self) -> Clock:
        return gpu.host_clock

    def forbid_waits(self, waits: Sequence[Wait], rule: str) -> None:
        if waits:
            n_others = len({wait.text for wait in waits}) - 1
            others = f" Other lines that wait: {n_others}." if n_others else ""
            raise WrongAnswerError(f"{waits[0].text}\n{rule}{others}")

    def forbid_wait_for(self, operation: Queued, until: Clock, rule: str) -> None:
        if operation.is_done_by(until):
            self.forbid_waits(
                [wait for wait in self.waits if operation.is_done_by(wait.host_clock)][:1], rule
            )

    def verify(
        self, name: str, got: object, wanted: torch.Tensor, advice: str = "", race_fix: str = ""
    ) -> None:
        """Read a result as its caller would. A race comes first, since it may be why the values are wrong.

        `race_fix` is for a puzzle that forbids the usual fix, which is to wait for a whole stream.
        """
        require(got is not None, f"{name} is None. Is a `return` missing?")
        try:
            values = torch.tensor(got.tolist() if isinstance(got, torch.Tensor) else got, dtype=torch.float64)
        except (TypeError, ValueError):
            raise WrongAnswerError(f"{name} is a {type(got).__name__}, and should hold numbers.") from None
        gpu.finish()
        gpu.check_usable()
        if self._races:
            raise WrongAnswerError(self._in_learners_words(self._races[0], race_fix))
        is_one_number = wanted.dim() == 0 and values.shape == (1,)
        require(
            values.shape == wanted.shape or is_one_number,
            f"{name} has the shape {list(values.shape)}, and should have {list(wanted.shape)}.",
        )
        tolerance = _TOLERANCE if wanted.is_floating_point() else 0
        values, wanted = values.view(wanted.shape), wanted.double()
        is_wrong = ~torch.isclose(values, wanted, tolerance, tolerance, equal_nan=True)
        if is_wrong.any():
            index = tuple(is_wrong.nonzero()[0].tolist())
            style = ".6g" if tolerance else ".15g"
            mistake = f"is {values[index]:{style}}, and should be {wanted[index]:{style}}."
            raise WrongAnswerError(f"{name}{list(index) or ''} {mistake} {advice}".strip())

    def _in_learners_words(self, race: Race, fix: str) -> str:
        """What the judge does with a result has no line in the learner's file: it stands for their caller."""
        facts, _, usual_fix = race.message.partition(TO_FIX)
        text = f"Freed too early: {race.message}"
        if not race.is_warning:
            text = f"A race: {facts}{self._failed_wait(race) or TO_FIX + (fix or usual_fix)}"
        text = text.replace(f"before {_OUTSIDE}", "before you return")
        text = re.sub(rf"(made|freed) at {_OUTSIDE}", r"\1 by the caller", text)
        return re.sub(rf"\S+ at {_OUTSIDE}", "your function's caller", text)

    def _failed_wait(self, race: Race) -> str | None:
        """If the learner did wait between the race's two uses, why that was not enough."""
        attempts = [each for each in self._attempts if race.first_time < each.time < race.time]
        queued = [each for each in self.queued if each.time <= race.first_time]
        if not (attempts and queued):
            return None
        (line, _, marks), first = attempts[-1], queued[-1]
        if not marks:
            return (
                f"\nThe event at {line} was never recorded, so it waits for nothing.{TO_FIX}call its "
                f"record() right after {race.first}, on the same stream."
            )
        if all(mark.queue is not first.place.queue for mark in marks):
            return (
                f"\nThe wait at {line} is for another stream.{TO_FIX}put {race.first} inside "
                "`with torch.cuda.stream(...)` for that stream, or wait for the stream that has the work."
            )
        if any(first.is_done_by(mark.clock) for mark in marks):  # one thread waited, and another reads
            return None
        copies = [each for each in queued if each.kind == "download"]
        if first.kind == "download" and any(each.is_done_by(marks[0].clock) for each in copies):
            return (
                f"\nThe wait at {line} is for an earlier copy, and the next copy writes the memory that you "
                f"read.{TO_FIX}give the next copy a second buffer, and read the one that you waited for."
            )
        return (
            f"\nThe event at {line} was recorded before {race.first} was queued, so it does not wait for "
            f"that.{TO_FIX}call its record() after that line."
        )
