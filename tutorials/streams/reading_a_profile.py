"""Reading a profile of your own. The page of the same name explains what this prints."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.tutorials.catalog import ROOT
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Result, lesson_options, table
from streamscope.tutorials.script import run_lesson

SCRIPT = ROOT / "examples" / "profile_me.py"


def record(log_every: int, file: Path) -> Result:
    """On the cpu device, which names a wait's own line."""
    run = [sys.executable, "-P", "-m", "streamscope.cli", "run", "--device", "cpu", "--trace", str(file)]
    subprocess.run([*run, str(SCRIPT), str(log_every)], stdout=subprocess.DEVNULL, check=True)
    return Result(read_recording(file))


def longest_wait(result: Result) -> dict[str, Any]:
    waits: list[dict[str, Any]] = report(result.recording)["overall"]["waits"]
    return max(waits, key=lambda wait: wait["time_ns"])


def main() -> None:
    options = lesson_options(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        files = options.trace or [Path(folder, name) for name in "ab"]
        results = {every: record(every, file) for every, file in zip((1, 12), files, strict=True)}
    rows: list[tuple[str | float, ...]] = [("log_every", "waits in", "at", "times", "in all", "device busy")]
    for every, result in results.items():
        wait, busy = longest_wait(result), report(result.recording)["overall"]["busy_ns"]
        rows.append((str(every), wait["call"], wait["where"], str(wait["count"]), wait["time_ns"], busy))
    table(*rows)
    conclude(claims(*results.values()))


def claims(often: Result, rarely: Result) -> Claims:
    many, one = longest_wait(often), longest_wait(rarely)
    return {
        "The line that logs waits twelve times, or once.": (many["count"], one["count"]) == (12, 1),
        "The one wait is far longer than one of the twelve.": one["time_ns"] > many["time_ns"] / 4,
    }


if __name__ == "__main__":
    run_lesson(main)
