"""Watches what a learner's code asks of the device. All that it notes follows from order, not from timing."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from streamscope.runtime.torch_cuda.gpu import Capture, gpu
from streamscope.runtime.torch_cuda.install import install
from streamscope.runtime.torch_cuda.queues import Mark, Work
from streamscope.runtime.torch_cuda.races import TO_FIX, Clock, RaceChecker
from streamscope.tracing.analysis.causes import cause_of_call
from streamscope.tracing.records import CallKind, Place, Race
from streamscope.tracing.script_recorder import ScriptRecorder
from streamscope.tutorials.checker.verdict import WrongAnswerError

_OUTSIDE = "the end of your function"
_QUERIES_THAT_SAY_NO = 3
_MOST_CALLS = 10_000
_TOLERANCE = 1e-4


class Queued(NamedTuple):
    """One operation in a stream."""

    work: Work
    call: str
    place: Mark
    host_clock: Clock  # what the host had waited for when it launched this

    def is_done_by(self, clock: Clock) -> bool:
        return clock.get(self.place.queue.order.number, 0) >= self.place.n_ops

    def may_overlap(self, other: "Queued") -> bool:
        return not (self.is_done_by(other.place.clock) or other.is_done_by(self.place.clock))


class Wait(NamedTuple):
    text: str  # the line, the call and the cause
    host_clock: Clock  # after it


class Given:
    """A function that a puzzle hands to the learner. Its last operation stands for each call."""

    def __init__(self, observer: "Observer", function: Callable[..., Any]) -> None:
        self._observer, self._function = observer, function
        self._works: set[Work] = set()
        self.n_calls = 0

    def __call__(self, *arguments: Any) -> Any:
        self.n_calls += 1
        require(self.n_calls <= _MOST_CALLS, f"Your loop does not end: it made over {_MOST_CALLS:,} calls.")
        result = self._function(*arguments)
        self._works.add(self._observer.newest_work)
        return result

    @property
    def runs(self) -> list[Queued]:
        """A call that is captured runs once for each replay."""
        return [each for each in self._observer.queued if each.work in self._works]


def require(condition: object, message: str) -> None:
    if not condition:
        raise WrongAnswerError(message)


class Observer:
    """Making one puts our `torch.cuda` in the place of torch's, for the rest of the process."""

    def __init__(self, file: Path) -> None:
        recorder = ScriptRecorder(lambda records: None, file).__enter__()
        install(recorder)
        self.queued: list[Queued] = []
        self.waits: list[Wait] = []
        self.newest_work: Work
        self._races: list[Race] = []
        self._n_queries = Counter[Place]()
        gpu.checker = RaceChecker(self._races.append)
        self._launch, self._wait, locate = gpu.launch, gpu.wait, recorder.lines.locate
        vars(gpu).update(launch=self._note_launch, wait=self._note_wait, is_reached=self._answer_query)
        vars(recorder.lines).update(locate=lambda: (locate()[0] or _OUTSIDE, ""))

    def _note_launch(
        self, name: str, prepare: Callable[[], Sequence[Work]], graph: Capture | None = None
    ) -> None:
        works: list[Work] = []

        def prepared() -> list[Work]:
            works.extend(prepare())
            return works

        host_clock = gpu.host_clock
        self._launch(name, prepared, graph)
        for work in works:
            self.newest_work = work
            if gpu.current not in gpu.captures:
                self.queued.append(Queued(work, name, gpu.current.mark(), host_clock))

    def _note_wait(
        self, name: str, marks: Sequence[Mark], kind: CallKind = "wait", operator: str = ""
    ) -> None:
        """A wait for work that the host knows to be done is free, so it does not count."""
        before = gpu.host_clock
        self._wait(name, marks, kind, operator)
        if gpu.host_clock != before:
            line, cause = gpu.recorder.lines.locate()[0], cause_of_call(kind, operator)
            self.waits.append(Wait(f"{line}: {name} waits, because {cause.reason}.", gpu.host_clock))

    def _answer_query(self, mark: Mark) -> bool:
        """As a slow device would, so that luck decides nothing. To ask again and again is to wait."""
        if mark.n_ops > gpu.host_clock.get(mark.queue.order.number, 0):
            self._n_queries[mark.place] += 1
            if self._n_queries[mark.place] <= _QUERIES_THAT_SAY_NO:
                return False
            self._note_wait("a loop around query", [mark])
        return True

    # For the judges

    def given(self, function: Callable[..., Any]) -> Given:
        return Given(self, function)

    def start(self) -> None:
        """Forget all so far, such as the making of a puzzle's tensors."""
        torch.cuda.synchronize()
        gpu.finish()
        for notes in (self.queued, self.waits, self._races):
            notes.clear()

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
            race = self._races[0]
            require(not race.is_warning, f"Freed too early: {race.message}")
            facts, _, usual_fix = race.message.partition(TO_FIX)
            raise WrongAnswerError(f"A race: {facts}{TO_FIX}{race_fix or usual_fix}")
        shapes = list(values.shape), list(wanted.shape)
        require(
            values.numel() == wanted.numel(), "{} has the shape {}, and should have {}.".format(name, *shapes)
        )
        values, wanted = values.view(wanted.shape), wanted.double()
        is_wrong = ~torch.isclose(values, wanted, rtol=_TOLERANCE, atol=_TOLERANCE)
        if is_wrong.any():
            index = tuple(is_wrong.nonzero()[0].tolist())
            mistake = f"{name}{list(index) or ''} is {values[index]:.6g}, and should be {wanted[index]:.6g}."
            raise WrongAnswerError(f"{mistake} {advice}".strip())
