"""A learner's files, made from the solutions."""

import json
import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

from streamscope.tutorials.catalog import PRINTED, find_lesson
from support.recordings import opened


def solution(lesson):
    return str(find_lesson(lesson).file("_solution.py"))


def write_changed(path, lesson, *changes, ending="_solution.py"):
    """Each change is an old text and a new one. Gives the line of the first."""
    source = original = find_lesson(lesson).file(ending).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)
    return original[: original.index(changes[0])].count("\n") + 1 if changes else 0


def bundled_runs(lesson, folder):
    with ZipFile(lesson.recorded) as archive:
        runs = [opened(Path(archive.extract(name, folder))) for name in lesson.run_names]
        return *runs, archive.read(PRINTED).decode()


_GRADER = """
import json, os, sys
from pathlib import Path
from streamscope.tutorials.checker.learners_file import import_file, lessons_named_in
from streamscope.tutorials.checker.puzzles.grading import grade_puzzle
from streamscope.tutorials.checker.puzzles.observer import Observer
seen, said = Observer(Path(sys.argv[1])), []
for file in sys.argv[1:]:
    try:
        score = grade_puzzle(*lessons_named_in(file), import_file(file), seen, [1])
        said.append(round(score.value) if score and "make_scheduler" in Path(file).read_text() else "passed")
    except Exception as error:
        said.append(str(error))
print(json.dumps(said), flush=True)
os._exit(0)  # as the checker does: a thread that is still in torch would abort an orderly exit
"""


def graded(files, environment):
    """In one process: "passed", a scheduler's score, or what is wrong."""
    command = [sys.executable, "-c", _GRADER, *files]
    return json.loads(subprocess.check_output(command, env=os.environ | environment, timeout=280))
