"""What a check is asked, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple


class WrongAnswerError(Exception):
    """The learner's code is valid, and does the wrong thing."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise WrongAnswerError(message)


class Score(NamedTuple):
    """Ours is 100, and more is better."""

    value: float
    explanation: str


class Request(NamedTuple):
    file: str
    device: str
    is_puzzle: bool = False  # it is `torch.cuda` code, and not a kernel
    homework: str | None = None  # the file of an instructor's exercise, in place of the lessons'
    exercise_names: Sequence[str] = ()  # as far as they are known before the file has run
    program: int | None = None  # the one that a picture follows
    shows_details: bool = True  # each size, the picture and the speed
    seeds: Sequence[int] = (1, 2, 3)  # of a project's workloads

    def all_failed(self, message: str, exit_code: int) -> "list[Verdict]":
        names: Sequence[str | None] = self.exercise_names or [None]
        return [Verdict(name, message, exit_code) for name in names]


class Verdict(NamedTuple):
    exercise: str | None  # None if the file does not say which it answers
    message: str
    exit_code: int
    score: float | None = None  # of a project that has passed

    @property
    def passed(self) -> bool:
        return self.exit_code == 0
