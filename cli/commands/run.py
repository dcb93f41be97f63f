"""`streamscope run`: anyone's `torch.cuda` script, watched and checked for races."""

import argparse
import os
import signal
import sys
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from streamscope.analysis.long_run import LongRun
from streamscope.analysis.report_text import summary
from streamscope.cli.screen import add_look_options, show_screen
from streamscope.cli.terminal import claim_terminal
from streamscope.cli.trace_option import trace_failure, trace_file
from streamscope.common import interrupts
from streamscope.common.limits import LARGEST_SCRIPT
from streamscope.common.units import size
from streamscope.tracing.records import Failed
from streamscope.tutorials.catalog import ROOT

if TYPE_CHECKING:
    from streamscope.cli.child_process import ScriptProcess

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
    # One argument, since argparse would take a `--` between two for itself.
    parser.add_argument(
        "words", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, and its arguments"
    )


def run(arguments: argparse.Namespace) -> Failed | None:
    name, *its_arguments = arguments.words[1:] if arguments.words[0] == "--" else arguments.words
    script = _find_script(name)
    _check_script(Path(script))
    from streamscope.cli.child_process import ScriptProcess

    has_screen, long_run = sys.stdin is not None and sys.stdin.isatty() and claim_terminal(), LongRun()
    with (
        trace_file(arguments.trace) as trace,
        ScriptProcess(script, its_arguments, arguments.device, trace, has_screen=has_screen) as process,
    ):
        failure = _watch(process, long_run, arguments) if has_screen else None
        _read_to_the_end(process, long_run, stops_it=has_screen)
        process.show_output()
        exit_code = process.exit_code
    recording = long_run.recording
    if recording.steps and recording.info:
        print(f"\n{summary(long_run.report(), hides_verdicts=arguments.hide_verdicts)}")
    elif recording.failure:
        failure = Failed(recording.failure.message, exit_code or int(bool(trace)))
    has_race = any(not race.is_warning for race in recording.races)
    return failure or Failed("", exit_code or int(has_race or bool(trace_failure(trace))))


def _find_script(name: str) -> str:
    """The lessons name their examples as in the checkout. Anywhere else, that means the installed ones."""
    installed = str(ROOT.parent / name)
    is_ours = Path(name).parts[:1] == (ROOT.name,) and os.path.lexists(installed)
    return installed if is_ours and not os.path.lexists(name) else name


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
    from streamscope.visualizer.live import LiveScript
    from streamscope.visualizer.scene import Scene

    scene = Scene(long_run.recording, is_live=True, is_live_script=True)
    failure = show_screen(scene, LiveScript(process, scene, long_run), look)
    look.hide_verdicts = scene.hides_verdicts  # the key v may have revealed them
    return failure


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
    long_run.complete()
