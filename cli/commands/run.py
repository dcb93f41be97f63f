"""`streamscope run`: anyone's `torch.cuda` script, watched and checked for races."""

import argparse
import signal
import sys
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from streamscope.cli.commands.generate import trace_file
from streamscope.cli.screen import add_look_options, show_screen
from streamscope.cli.terminal import claim_terminal
from streamscope.common import interrupts
from streamscope.common.limits import LARGEST_SCRIPT
from streamscope.common.units import size
from streamscope.tracing.analysis.long_run import LongRun
from streamscope.tracing.analysis.report_text import summary
from streamscope.tracing.failures import FAILURE
from streamscope.tracing.records import Failed

if TYPE_CHECKING:
    from streamscope.cli.script.client import ScriptProcess

SUMMARY = "run a torch.cuda script with or without a GPU, watch it, and check it for races"
_POLL_S = 0.1
_TIME_TO_STOP_S = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", metavar="FILE", help="save a recording, as the script goes")
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto is cuda if there is a GPU; only cpu checks for races",
    )
    add_look_options(parser)
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="passed on to the script")


def run(arguments: argparse.Namespace) -> Failed | None:
    _check_script(Path(arguments.script))
    if sys.platform != "linux":
        return Failed(
            "running a script needs Linux. On Windows use WSL, and on a Mac the Colab notebook.", FAILURE
        )
    from streamscope.cli.script.client import ScriptProcess

    has_screen, long_run = sys.stdin is not None and sys.stdin.isatty() and claim_terminal(), LongRun()
    with (
        trace_file(arguments.trace) as trace,
        ScriptProcess(
            arguments.script, arguments.arguments, arguments.device, trace, has_screen=has_screen
        ) as process,
    ):
        failure = _watch(process, long_run, arguments) if has_screen else None
        _read_to_the_end(process, long_run, stops_it=has_screen)
        process.show_output()
        exit_code = process.exit_code
    recording = long_run.recording
    if recording.steps:
        print(f"\n{summary(long_run.report())}")
    elif recording.failure:
        return Failed(recording.failure.message, exit_code)
    has_race = any(not race.is_warning for race in recording.races)
    return failure or Failed("", exit_code or int(has_race))


def _check_script(path: Path) -> None:
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a file")
        with path.open("rb") as file:
            content = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > LARGEST_SCRIPT:
        raise ValueError(f"{path} is over {size(LARGEST_SCRIPT)}, the limit for a script")
    if b"\0" in content:
        raise ValueError(f"{path} is not Python source. If it is in UTF-16, save it as UTF-8.")
    if path.suffix == ".ipynb":
        raise ValueError(f"{path} is a notebook. Make it a script: jupyter nbconvert --to script")


def _watch(process: "ScriptProcess", long_run: LongRun, look: argparse.Namespace) -> Failed | None:
    from streamscope.visualizer.live_script import LiveScript
    from streamscope.visualizer.scene import Scene

    scene = Scene(long_run.recording, is_live=True, is_live_script=True)
    return show_screen(scene, LiveScript(process, scene, long_run), look)


def _read_to_the_end(process: "ScriptProcess", long_run: LongRun, *, stops_it: bool) -> None:
    """On ctrl+c the script gets a moment to end its recording, so that there is a summary."""
    deadlines: list[float] = []

    def stop(*_: object) -> None:
        deadlines.append(monotonic() + _TIME_TO_STOP_S)

    interrupts.take_time_after_ctrl_c()
    usual = signal.signal(signal.SIGINT, stop)
    if stops_it:
        stop()
    is_told = False
    try:
        while not process.has_ended:
            long_run.extend(process.poll(_POLL_S))
            # A terminal sends ctrl+c to the script too, but `kill` does not.
            if deadlines and not is_told and (stops_it or monotonic() > deadlines[0] - _TIME_TO_STOP_S + 0.3):
                process.interrupt()
                is_told = True
            if deadlines and monotonic() > deadlines[0]:
                process.kill()
    finally:
        signal.signal(signal.SIGINT, usual)
    long_run.recording.complete()
