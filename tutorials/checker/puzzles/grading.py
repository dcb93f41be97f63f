"""Runs a judge on a learner's answer, and words what the answer raises."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from streamscope.tutorials.catalog import Lesson
from streamscope.tutorials.checker.homework import Homework
from streamscope.tutorials.checker.learners_file import blaming, line_of
from streamscope.tutorials.checker.puzzles import judges, serving_judges
from streamscope.tutorials.checker.puzzles.observer import Observer
from streamscope.tutorials.checker.puzzles.scheduler_project import grade_scheduler
from streamscope.tutorials.checker.puzzles.training_project import grade_training
from streamscope.tutorials.checker.verdict import Score, WrongAnswerError


def grade_puzzle(
    puzzle: Lesson | Homework, module: ModuleType, seen: Observer, seeds: Sequence[int]
) -> Score | None:
    """Raises WrongAnswerError at the first mistake."""
    path, answer = Path(str(module.__file__)), getattr(module, puzzle.function, None)
    if not callable(answer):
        raise ValueError(f"{path.name} answers no exercise: it must define {puzzle.function}")
    if isinstance(puzzle, Homework):
        judge: Callable[..., Score | None] = partial(_homework, puzzle)
    elif puzzle.folder == "projects":
        judge = partial(grade_scheduler if puzzle.name == "your_scheduler" else grade_training, seeds)
    else:
        judge = getattr(serving_judges if puzzle.folder == "serving" else judges, puzzle.name)
    torch.manual_seed(0)
    seen.start()
    try:
        with blaming(path), _faults_as_on_a_gpu(path), _first_error_of_a_capture(path):
            return judge(answer, seen)
    except (WrongAnswerError, ValueError) as error:
        raise type(error)(f"{error}\nThat was with {seen.case}." if seen.case else str(error)) from error


@contextmanager
def _faults_as_on_a_gpu(path: Path) -> Iterator[None]:
    """Our device knows which line faulted. To find that is the puzzle, so it is left out."""
    try:
        yield
    except torch.AcceleratorError as error:
        text, is_late, _ = str(error).partition("\nA GPU would not say where")
        if not is_late:
            raise
        line = line_of(error, path)
        if line and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            raise WrongAnswerError(
                f"{text}\nIt was raised at {line}. Every launch waits now, so that line launched the kernel."
            ) from None
        raise WrongAnswerError(
            f"{text}\nIt was raised {f'at {line}' if line else 'by the first wait after your function'}. "
            "The kernel that faulted may have been launched by any line up to there."
        ) from None


@contextmanager
def _first_error_of_a_capture(path: Path) -> Iterator[None]:
    """The end of a broken capture raises a second error, which does not say what broke it."""
    try:
        yield
    except torch.AcceleratorError as error:
        if not (first := error.__context__) or "previous error during capture" not in str(error):
            raise
        raise WrongAnswerError(
            f"{line_of(first, path)}: {first}\nNothing runs during a capture, so the host cannot wait there. "
            "An index makes it wait if it is a host tensor, or has no dimensions: use a tensor of shape [1] "
            "on the device."
        ) from None


def _homework(homework: Homework, answer: Callable[..., object], seen: Observer) -> None:
    for sizes in homework.sizes:
        on_host = homework.arguments(sizes)
        on_device = [each.cuda() if isinstance(each, torch.Tensor) else each for each in on_host.values()]
        wanted = torch.as_tensor(homework.reference(**on_host))
        seen.start(homework.describe(sizes))
        result = answer(*on_device)
        if len(seen.waits) > (homework.most_waits or 0):
            rule = f"Waits: {len(seen.waits)}, and the most that are allowed: {homework.most_waits}."
            seen.forbid_waits(seen.waits, rule)
        seen.verify("the result", result, wanted)
