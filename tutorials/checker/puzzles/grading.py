"""Runs a judge on a learner's answer, and words what the answer raises."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from streamscope.tutorials.catalog import Lesson
from streamscope.tutorials.checker.homework import Homework
from streamscope.tutorials.checker.learners_file import blaming, line_of
from streamscope.tutorials.checker.puzzles import judges
from streamscope.tutorials.checker.puzzles.observer import Observer
from streamscope.tutorials.checker.verdict import WrongAnswerError


def grade_puzzle(puzzle: Lesson | Homework, module: ModuleType, seen: Observer) -> None:
    """Raises WrongAnswerError at the first mistake."""
    path, answer = Path(str(module.__file__)), getattr(module, puzzle.function, None)
    if not callable(answer):
        raise ValueError(f"{path.name} answers no exercise: it must define {puzzle.function}")
    judge = partial(_homework, puzzle) if isinstance(puzzle, Homework) else getattr(judges, puzzle.name)
    torch.manual_seed(0)
    with blaming(path), _faults_as_on_a_gpu(path):
        judge(answer, seen)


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
        raise WrongAnswerError(
            f"{text}\nIt was raised {f'at {line}' if line else 'by the first wait after your function'}. "
            "The kernel that faulted may have been launched by any line up to there."
        ) from None


def _homework(homework: Homework, answer: Callable[..., object], seen: Observer) -> None:
    for sizes in homework.sizes:
        on_host = homework.arguments(sizes)
        on_device = [each.cuda() if isinstance(each, torch.Tensor) else each for each in on_host.values()]
        wanted = torch.as_tensor(homework.reference(**on_host))
        seen.start()
        result = answer(*on_device)
        if len(seen.waits) > (homework.most_waits or 0):
            rule = f"Waits: {len(seen.waits)}, and the most that are allowed: {homework.most_waits}."
            seen.forbid_waits(seen.waits, rule)
        seen.verify("the result", result, wanted)
