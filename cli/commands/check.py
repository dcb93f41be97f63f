"""`streamscope check`: grades a learner's kernel or puzzle."""

import argparse
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

from streamscope.cli.options import seconds
from streamscope.common.device_names import DEVICE_NAMES, DEVICE_NAMES_IN_WORDS
from streamscope.common.paths import short_path
from streamscope.common.text import printable
from streamscope.tracing.failures import FAILURE
from streamscope.tracing.records import Failed
from streamscope.tutorials.catalog import LESSONS, ROOT, Lesson
from streamscope.tutorials.checker.grade import grade, grade_apart
from streamscope.tutorials.checker.learners_file import lessons_named_in, read_source
from streamscope.tutorials.checker.verdict import Request, Verdict

SUMMARY = "grade your kernel or puzzle for a lesson, and say what is wrong"
_TIMEOUT_S = 90
_POLL_S = 0.25
_NO_MORE = "There are no more hints. A lesson's page has its answer."

Grader = Callable[[str], Iterator[Verdict]]  # from a file's name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a starter that you have filled in, under any name")
    add(
        "--device",
        default="auto",
        metavar="auto|cuda[:N]|cpu|interpreter",
        help="for a kernel. auto is cuda if there is a GPU; cpu then goes first, to check the bounds",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--watch", action="store_true", help="check again whenever the file is saved")
    mode.add_argument("--json", action="store_true", help="print a list with a verdict for each file")
    add("--program", type=int, metavar="N", help="the program that a kernel's picture follows")
    add("--exercise", metavar="FILE", help="an instructor's exercise, in place of the lessons'")
    add("--seeds", nargs="+", type=int, metavar="N", help="for a project's workloads (default: 1 2 3)")
    add("--timeout", type=seconds, metavar="S", help=f"for each file (default: {_TIMEOUT_S})")


def run(arguments: argparse.Namespace) -> Failed | None:
    if arguments.watch and len(arguments.files) > 1:
        raise ValueError("--watch takes one file")
    verdicts_of = _grader(arguments)
    if arguments.json or len(arguments.files) > 1:
        return _grade_a_class(arguments.files, verdicts_of, as_json=arguments.json)
    (file,) = arguments.files
    if arguments.watch:
        _watch(file, lambda: _tell(file, list(verdicts_of(file)), arguments))
    return _tell(file, list(verdicts_of(file)), arguments)


def _grader(arguments: argparse.Namespace) -> Grader:
    """What is the same for all files is refused here, so that it is never blamed on each of them."""
    if not re.fullmatch(DEVICE_NAMES, arguments.device):
        raise ValueError(f"unknown device {arguments.device!r}: use {DEVICE_NAMES_IN_WORDS}")
    is_class = arguments.json or len(arguments.files) > 1
    common = Request(
        "",
        arguments.device,
        homework=arguments.exercise,
        program=arguments.program,
        shows_details=not is_class,
    )
    common = common._replace(seeds=arguments.seeds or common.seeds)
    if arguments.exercise:
        from streamscope.tutorials.checker.homework import Homework

        homework = Homework(arguments.exercise)
        common = common._replace(exercise_names=[homework.name], is_puzzle=homework.most_waits is not None)

    def verdicts_of(file: str) -> Iterator[Verdict]:
        for request in _by_process(common._replace(file=file)):
            if request.is_puzzle or is_class or arguments.watch or arguments.timeout:
                yield from grade_apart(request, arguments.timeout or _TIMEOUT_S)
            else:  # in this process, a debugger has the terminal. A kernel's launches have their own limit
                yield from grade(request)

    return verdicts_of


def _by_process(request: Request) -> list[Request]:
    """A file's kernels share one. Each puzzle needs its own, since nothing works after a device's fault."""
    if request.homework or not (lessons := lessons_named_in(request.file)):
        return [request]
    kernels = [lesson.name for lesson in lessons if lesson.is_about_kernels]
    puzzles = [lesson.name for lesson in lessons if not lesson.is_about_kernels]
    requests = [request._replace(exercise_names=kernels)] if kernels else []
    return requests + [request._replace(exercise_names=[name], is_puzzle=True) for name in puzzles]


def _grade_a_class(files: list[str], verdicts_of: Grader, *, as_json: bool) -> Failed | None:
    rows = []
    for file in files:
        for each in verdicts_of(file):
            row = {"file": file, "exercise": each.exercise, "passed": each.passed, "message": each.message}
            rows.append(row if each.score is None else row | {"score": round(each.score, 1)})
            if not as_json:
                _print_row(file, each, "" if each.passed else each.message)
    if as_json:
        print(json.dumps(rows, indent=2))
    return None if all(row["passed"] for row in rows) else Failed("", FAILURE)


def _print_row(file: str, verdict: Verdict, why: str = "") -> None:
    row = f"{'passed' if verdict.passed else 'FAILED'}  {short_path(file)}  {verdict.exercise or ''}"
    row += "" if verdict.score is None else f"  score {verdict.score:.1f}"
    print(printable("\n        ".join([row, *why.splitlines()])), flush=True)


def _tell(file: str, verdicts: list[Verdict], arguments: argparse.Namespace) -> Failed | None:
    """For a learner: each exercise's first mistake, or else a tick and where to go on."""
    lesson: Lesson | None = None
    is_own_work = not (arguments.exercise or Path(file).resolve().is_relative_to(ROOT.resolve()))
    mistakes: dict[str, str] = {}  # a file that cannot be imported has the same one for every exercise
    for verdict in verdicts:
        lesson = next((each for each in LESSONS if is_own_work and each.name == verdict.exercise), None)
        if len(verdicts) > 1:
            _print_row(file, verdict)
        if not verdict.passed:
            offer = f"\nFor a hint: streamscope learn {lesson.name} --hint 1" if lesson else ""
            mistakes.setdefault(verdict.message, verdict.message + ("" if arguments.watch else offer))
            continue
        if verdict.score is not None:
            print(printable(verdict.message))
        if lesson:
            lesson.mark_solved()
    if mistakes:
        return Failed("\n\n".join(mistakes.values()), max(each.exit_code for each in verdicts))
    print("Passed.")
    if lesson:
        unsolved = [each for each in LESSONS if not each.is_solved]
        following = next((each for each in unsolved if each.number > lesson.number), None)
        print(f"Solved: {len(LESSONS) - len(unsolved)} of {len(LESSONS)}.", end="")
        print(f" Next: streamscope learn {following.name}" if following else "")
    return None


def _print_wrapped(text: str) -> None:
    Console(soft_wrap=not sys.stdout.isatty()).print(Text(printable(text)))


def _watch(file: str, check: Callable[[], Failed | None]) -> None:
    """Until ctrl+c. It compares the text, since editors replace a file in many ways."""
    checked, n_hints = None, 0
    has_keys = sys.stdin is not None and sys.stdin.isatty()
    source, enter = read_source(file), threading.Semaphore(0)

    def read_keys() -> None:
        while os.read(sys.stdin.fileno(), 1024):  # a terminal gives a line at a time
            enter.release()

    if has_keys:
        threading.Thread(target=read_keys, daemon=True).start()
    while True:
        if source != checked:
            checked = source
            clear = "\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n"
            print(clear + printable(f"Checking {short_path(file)} at {time.strftime('%X')}"), flush=True)
            if failure := check():
                _print_wrapped(failure.message)
            keys = " Enter gives a hint," if has_keys and failure else ""
            print(f"\nWaiting for the next save.{keys} {'and c' if keys else 'C'}trl+c ends.", flush=True)
        if enter.acquire(timeout=_POLL_S):
            lessons = lessons_named_in(file)
            hints = lessons[0].hints if lessons else []
            _print_wrapped(
                f"Hint {n_hints + 1} of {len(hints)}: {hints[n_hints]}" if n_hints < len(hints) else _NO_MORE
            )
            n_hints += 1
        with suppress(ValueError):  # it is gone for a moment during a save
            source = read_source(file) or source
