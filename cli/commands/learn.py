"""`streamscope learn`: the lessons, and their experiments."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

from streamscope.cli.commands.replay import replay
from streamscope.cli.screen import add_look_options, wants_ascii
from streamscope.cli.terminal import claim_terminal
from streamscope.common.defaults import DEFAULT_MODEL, DEFAULT_PROMPT
from streamscope.common.host_limits import IS_LINUX, NEEDS_LINUX
from streamscope.common.saving import saved_whole
from streamscope.tracing.records import Failed
from streamscope.tutorials.catalog import (
    FIRST_PAGE,
    GLOSSARY,
    LESSONS,
    PRINTED,
    Lesson,
    find_lesson,
    title_of,
)

SUMMARY = "lessons on asynchronous execution, on writing kernels, and on serving"
_PYTHON = (sys.executable, "-P", "-m")
_SWITCHES = {"fusion": ["--fuse"], "quantized_weights": ["--weights", "int8"]}  # or that kernel is not used


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "lesson", nargs="?", metavar="LESSON", help="a name, a number, what_is_a_gpu or glossary"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="name the lessons, one a line")
    action.add_argument(
        "--starter", action="store_true", help="write the starter of a lesson's exercise here"
    )
    action.add_argument("--hint", type=int, metavar="N", help="print the exercise's Nth hint, from 1")
    action.add_argument("--answer", type=int, metavar="N", help="print the page's Nth answer, from 1")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for the experiments (default: %(default)s)")
    add_look_options(parser)


def run(arguments: argparse.Namespace) -> Failed | None:
    name = arguments.lesson
    unnumbered = {each.stem: each for each in (FIRST_PAGE, GLOSSARY)}.get(str(name).replace("-", "_"))
    lesson = None if name is None or unnumbered else find_lesson(name)
    page = lesson.file(".md") if lesson else unnumbered
    if arguments.list:
        print("\n".join(each.name for each in LESSONS))
    elif arguments.starter or arguments.hint is not None or arguments.answer is not None:
        if not lesson:
            raise ValueError(
                "--starter, --hint and --answer need a lesson. To see their names: streamscope learn --list"
            )
        if arguments.starter:
            print(_write_starter(lesson))
        elif arguments.answer is None:
            print(_hint(lesson, arguments.hint))
        else:
            print(_answer(lesson, arguments.answer))
    elif claim_terminal():
        return _read(page, arguments)
    elif page:
        print(lesson.folded_page if lesson else page.read_text("utf-8"), end="")
    else:
        print(f"    {FIRST_PAGE.stem:<28}{title_of(FIRST_PAGE)}")
        for each in LESSONS:
            tick = "  (solved)" if each.is_solved else ""
            print(f"{each.number:>2}  {each.name:<28}{each.title}{tick}")
        print(f"    {GLOSSARY.stem:<28}{title_of(GLOSSARY)}")
    return None


def _hint(lesson: Lesson, number: int) -> str:
    hints = lesson.hints
    if not 1 <= number <= len(hints):
        solution = f"streamscope learn {lesson.name} --answer {len(lesson.answers)}"
        raise ValueError(f"{lesson.name} has hints 1 to {len(hints)}. For the solution: {solution}")
    return f"Hint {number} of {len(hints)}: {hints[number - 1]}"


def _answer(lesson: Lesson, number: int) -> str:
    answers = lesson.answers
    if not 1 <= number <= len(answers):
        raise ValueError(f"{lesson.name} has no answer {number}: its last is answer {len(answers)}")
    return answers[number - 1]


def _write_starter(lesson: Lesson) -> str:
    starter = lesson.file("_starter.py")
    if os.path.lexists(starter.name):
        raise ValueError(f"{starter.name} is here already, and may hold your work. Move it away first.")
    try:
        with saved_whole(Path(starter.name)) as file:
            file.write(starter.read_bytes())
    except ValueError as error:
        raise OSError(str(error)) from error  # the name is ours, so this is no bad input
    return f"Wrote {starter.name}. Edit it, and then run: streamscope check {starter.name}"


def _read(first: Path | None, arguments: argparse.Namespace) -> Failed | None:
    """The reader closes for each experiment, and opens again at the same place."""
    from streamscope.visualizer.reader import Bookmark, Page, Reader

    def pages() -> list[Page]:
        lessons = [Page(each.title, each.file(".md"), each.number, each.is_solved) for each in LESSONS]
        return [Page(title_of(FIRST_PAGE), FIRST_PAGE), *lessons, Page(title_of(GLOSSARY), GLOSSARY)]

    place = Bookmark([page.path for page in pages()].index(first)) if first else None
    while choice := Reader(pages(), place, theme=arguments.theme, is_ascii=wants_ascii(arguments)).run():
        place, lesson = choice.bookmark, LESSONS[choice.bookmark.page - 1]
        with suppress(KeyboardInterrupt, EOFError):
            if not _act(choice.action, lesson, arguments):
                input("\nPress enter to go back to the lesson.")
    return None


def _act(action: str, lesson: Lesson, arguments: argparse.Namespace) -> bool:
    """Whether the learner has seen all of it, so that the reader can open again at once."""
    print(f"\n{lesson.title}\n")
    if action == "starter":
        try:
            print(_write_starter(lesson))
        except (ValueError, OSError) as refusal:
            print(refusal)
        return False
    if lesson.folder == "projects":
        print("A project has no script. Press s for its starter.")
        return False
    if not (IS_LINUX and all(map(find_spec, ("torch", "triton")))):
        return _show_what_was_recorded(action, lesson, arguments)
    if action == "run":
        options = ["--model", arguments.model] if lesson.is_recorded else []
        subprocess.run([*_PYTHON, lesson.module, *options])
        return False
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in lesson.run_names]
        print("Recording two runs. That can take a minute...\n")
        if any(subprocess.run(each).returncode for each in experiment(lesson, arguments.model, files)):
            return False
        return replay(files, arguments) is None


def _show_what_was_recorded(action: str, lesson: Lesson, arguments: argparse.Namespace) -> bool:
    """For a system that cannot run the experiments. It can still check the puzzles."""
    if not lesson.is_recorded:
        print(f"This cannot run here. {NEEDS_LINUX}")
        return False
    with ZipFile(lesson.recorded) as archive, tempfile.TemporaryDirectory() as folder:
        if action == "run":
            print("The script needs Linux, torch and Triton, so this is what it printed elsewhere.")
            print(archive.read(PRINTED).decode(), end="")
            return False
        return replay([archive.extract(name, folder) for name in lesson.run_names], arguments) is None


def experiment(lesson: Lesson, model: str, files: list[str]) -> list[list[str]]:
    """The commands that record a lesson's two runs: for a kernel, with its solution and without."""
    if lesson.is_recorded:
        return [[*_PYTHON, lesson.module, "--model", model, "--trace", *files]]
    generate = [*_PYTHON, "streamscope.cli", "generate", DEFAULT_PROMPT, "--model", model]
    generate += ["--max-tokens", "12"]
    generate += _SWITCHES.get(lesson.name, [])
    solution = ["--kernel", str(lesson.file("_solution.py"))]
    return [[*generate, *solution, "--trace", files[0]], [*generate, "--trace", files[1]]]
