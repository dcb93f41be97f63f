"""Grades one file, in this process or in one of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil

from streamscope.common.paths import short_path, shorten_paths
from streamscope.tracing.failures import FAILURE, describe
from streamscope.tracing.records import Failed
from streamscope.tutorials.catalog import LESSONS, find_lesson
from streamscope.tutorials.checker.learners_file import import_file
from streamscope.tutorials.checker.verdict import Request, Score, Verdict, WrongAnswerError

Checks = dict[str, Callable[[], Score | None]]  # by exercise


def grade(request: Request) -> Iterator[Verdict]:
    """One verdict for each exercise of the request."""
    try:
        checks = _checks(request)
    except Exception as error:
        yield from request.all_failed(*_message_and_code(error))
        return
    for name, check in checks.items():
        try:
            score = check()
        except Exception as error:
            yield Verdict(name, *_message_and_code(error))
        else:
            yield Verdict(name, score.explanation, 0, score.value) if score else Verdict(name, "Passed.", 0)


def _message_and_code(error: Exception) -> tuple[str, int]:
    failure = Failed(str(error), FAILURE) if isinstance(error, WrongAnswerError) else describe(error)
    return shorten_paths(failure.message), failure.exit_code


def _checks(request: Request) -> Checks:
    from streamscope.tutorials.checker.homework import Homework

    homework = Homework(request.homework) if request.homework else None
    if request.is_puzzle:
        from streamscope.tutorials.checker.puzzles.grading import grade_puzzle
        from streamscope.tutorials.checker.puzzles.observer import Observer

        seen = Observer(Path(request.file).absolute())  # before the file can take anything from torch.cuda
        module = import_file(request.file)
        (name,) = request.exercise_names
        return {name: partial(grade_puzzle, homework or find_lesson(name), module, seen, request.seeds)}
    if not (request.exercise_names or find_spec("triton")):
        import_file(request.file)  # a kernel's file says that it needs Triton
        names = ", ".join(each.function for each in LESSONS if not each.is_about_kernels)
        raise ValueError(f"{short_path(request.file)} answers no puzzle: it must define one of {names}")

    from streamscope.runtime.devices import open_device
    from streamscope.tutorials.checker.answers import read_answers
    from streamscope.tutorials.checker.correctness import check
    from streamscope.tutorials.checker.exercises import EXERCISES, KernelHomework

    answers = read_answers(request.file, [KernelHomework.of(homework)] if homework else EXERCISES)
    device = open_device(request.device)
    return {answer.exercise.lesson: partial(check, answer, device, request) for answer in answers}


def grade_apart(request: Request, timeout_s: float) -> list[Verdict]:
    """In a process of its own, so that the file's crash or hang ends nothing else.

    This is no sandbox: the file runs with all the rights of the user.
    """
    output = None if request.shows_details else subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "verdicts.json")
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, json.dumps(request), answer, str(os.getpid())],
            env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if request.is_puzzle else {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            cause = f"was still running after {timeout_s:g} s. Look for an endless loop, or raise --timeout"
        else:
            if code == 0 and answer.exists():
                return [Verdict(*each) for each in json.loads(answer.read_text())]
            cause = (
                f"crashed ({signal.strsignal(-code)})"
                if code < 0
                else f"ended the check, with exit code {code}"
            )
        finally:
            _kill_with_all_it_started(process.pid)
            process.wait()
    return request.all_failed(f"{short_path(request.file)} {cause}.", FAILURE)


def _kill_with_all_it_started(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError, psutil.Error):  # they have ended already
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:  # Windows
            for each in [*(process := psutil.Process(pid)).children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()


def _end_with(parent: psutil.Process) -> None:
    """If `check` is killed, nobody else would stop an endless loop."""
    parent.wait()
    _kill_with_all_it_started(os.getpid())


if __name__ == "__main__":  # the process that `grade_apart` starts
    threading.Thread(target=_end_with, args=[psutil.Process(int(sys.argv[3]))], daemon=True).start()
    _request, _answer = Request(*json.loads(sys.argv[1])), Path(sys.argv[2])
    _answer.write_text(json.dumps(list(grade(_request))))
    sys.stdout.flush()
    os._exit(0)  # the learner's threads or queued work must not hold up the verdict
