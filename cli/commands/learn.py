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
from streamscope.common.saving import saved_whole
from streamscope.tracing.records import Failed
from streamscope.tutorials.catalog import LESSONS, PRINTED, Lesson, find_lesson

SUMMARY = "lessons on asynchronous execution, and on writing kernels"
_PYTHON = (sys.executable, "-P", "-m")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("lesson", nargs="?", metavar="LESSON", help="a name, or a number")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="name the lessons, one a line")
    action.add_argument("--starter", action="store_true", help="write a kernel lesson's starter file here")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for the experiments (default: %(default)s)")
    add_look_options(parser)


def run(arguments: argparse.Namespace) -> Failed | None:
    lesson = None if arguments.lesson is None else find_lesson(arguments.lesson)
    if arguments.list:
        print("\n".join(each.name for each in LESSONS))
    elif arguments.starter:
        print(_write_starter(lesson))
    elif claim_terminal():
        return _read(lesson, arguments)
    elif lesson:
        print(lesson.page, end="")
    else:
        print("\n".join(f"{each.number:>2}  {each.name:<28}{each.title}" for each in LESSONS))
    return None


def _write_starter(lesson: Lesson | None) -> str:
    if not (lesson and lesson.is_about_kernels):
        names = ", ".join(each.name for each in LESSONS if each.is_about_kernels)
        raise ValueError(f"--starter needs one of the kernel lessons: {names}")
    starter = lesson.file("_starter.py")
    if os.path.lexists(starter.name):
        raise ValueError(f"{starter.name} is here already, and may hold your work. Move it away first.")
    try:
        with saved_whole(Path(starter.name)) as file:
            file.write(starter.read_bytes())
    except ValueError as error:
        raise OSError(str(error)) from error  # the name is ours, so this is no bad input
    return f"Wrote {starter.name}. Edit it, and then run: streamscope check {starter.name}"


def _read(lesson: Lesson | None, arguments: argparse.Namespace) -> Failed | None:
    """The reader closes for each experiment, and opens again on the same page."""
    from streamscope.visualizer.reader import Page, Reader

    pages = [Page(each.title, each.page, each.is_about_kernels) for each in LESSONS]
    place = LESSONS.index(lesson) if lesson else None
    while choice := Reader(pages, place, theme=arguments.theme, is_ascii=wants_ascii(arguments)).run():
        place, lesson = choice.page, LESSONS[choice.page]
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
    if not all(map(find_spec, ("torch", "triton"))):
        return _show_what_was_recorded(action, lesson, arguments)
    if action == "run":
        options = [] if lesson.is_about_kernels else ["--model", arguments.model]
        subprocess.run([*_PYTHON, lesson.module, *options])
        return False
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in lesson.run_names]
        print("Recording two runs...\n")
        if any(subprocess.run(each).returncode for each in experiment(lesson, arguments.model, files)):
            return False
        return replay(files, arguments) is None


def _show_what_was_recorded(action: str, lesson: Lesson, arguments: argparse.Namespace) -> bool:
    """For a system on which nothing can run."""
    if lesson.is_about_kernels:
        print("Kernels need torch and Triton, and one is missing. Use Linux, WSL or the Colab notebook.")
        return False
    with ZipFile(lesson.recorded) as archive, tempfile.TemporaryDirectory() as folder:
        if action == "run":
            print("torch and Triton are not both installed, so this is what the script printed elsewhere.")
            print(archive.read(PRINTED).decode(), end="")
            return False
        return replay([archive.extract(name, folder) for name in lesson.run_names], arguments) is None


def experiment(lesson: Lesson, model: str, files: list[str]) -> list[list[str]]:
    """The commands that record a lesson's two runs: for a kernel, with its solution and without."""
    if not lesson.is_about_kernels:
        return [[*_PYTHON, lesson.module, "--model", model, "--trace", *files]]
    generate = [*_PYTHON, "streamscope.cli", "generate", DEFAULT_PROMPT, "--model", model]
    generate += ["--max-tokens", "12"]
    if lesson.name == "fusion":
        generate.append("--fuse")
    solution = ["--kernel", str(lesson.file("_solution.py"))]
    return [[*generate, *solution, "--trace", files[0]], [*generate, "--trace", files[1]]]
