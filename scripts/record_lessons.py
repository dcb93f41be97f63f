"""Records the lessons on streams and on serving again, on this machine, for learners who cannot run them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from streamscope.analysis.files import read_recording
from streamscope.cli.commands.learn import experiment
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.tutorials.catalog import LESSONS, PRINTED, Lesson


def record(lesson: Lesson, folder: Path) -> None:
    files = [folder / name for name in lesson.run_names]
    (command,) = experiment(lesson, DEFAULT_MODEL, list(map(str, files)))
    printed = subprocess.check_output(command, text=True, env=os.environ | {"STREAMSCOPE_TIME_EVERY": "1"})
    if "Warning:" in printed:
        raise SystemExit(
            f"{printed}\n{lesson.name} was not saved: a bundled run must show what its page says."
        )
    info = read_recording(files[0]).info
    assert info
    with ZipFile(lesson.recorded, "w", ZIP_DEFLATED, compresslevel=9) as archive:
        archive.writestr(PRINTED, f"Recorded on {info.machine}.\n\n{printed}")
        for file in files:
            archive.write(file, file.name)


for each in LESSONS:
    if each.is_recorded and each.name in (sys.argv[1:] or [each.name]):
        print(each.title, flush=True)
        with tempfile.TemporaryDirectory() as name:
            record(each, Path(name))
