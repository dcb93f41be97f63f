"""`streamscope run`: anyone's `torch.cuda` script, watched and checked for races."""

import argparse
import os
import signal
import sys
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from streamscope.analysis.find_steps import find_steps
from streamscope.analysis.long_run import LongRun
from streamscope.analysis.loop_waits import max_waits, turns_of
from streamscope.analysis.prediction_text import with_prediction
from streamscope.analysis.report_text import findings, summary
from streamscope.cli.options import add_gpu_option
from streamscope.cli.pipe import Script
from streamscope.cli.screen import add_look_options, show_screen
from streamscope.cli.terminal import claim_terminal
from streamscope.cli.trace_option import trace_failure, trace_file
from streamscope.common import interrupts
from streamscope.common.limits import LARGEST_SCRIPT
from streamscope.common.units import counted, size
from streamscope.tracing.recording import Recording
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
    parser.add_argument("--steps", type=int, metavar="N", help="end the script after N steady steps")
    parser.add_argument(
        "--max-waits", type=int, metavar="N", help="exit with 1 if a steady step has more than N waits"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m"
    )
    add_gpu_option(parser)
    add_look_options(parser)
    # One argument, since argparse would take a `--` between two for itself.
    parser.add_argument(
        "words", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, and its arguments"
    )


def run(arguments: argparse.Namespace) -> Failed | None:
    from streamscope.cli.child_process import ScriptProcess

    script, long_run, is_gate = _chosen_script(arguments), LongRun(), arguments.max_waits is not None
    is_unattended = is_gate or script.runs_tests or os.environ.get("CI")  # some CI jobs do have a terminal
    has_screen = not is_unattended and sys.stdin is not None and sys.stdin.isatty() and claim_terminal()
    count_missing = partial(_count_missing_steps, recording := long_run.recording, script.n_steps or 0)
    with (
        trace_file(arguments.trace) as trace,
        ScriptProcess(script, trace, count_missing, has_screen=has_screen) as process,
    ):
        failure = _watch(process, long_run, arguments) if has_screen else None
        _read_to_the_end(process, long_run, stops_it=has_screen)
        process.show_output()
        exit_code = process.exit_code
    if recording.steps and recording.info:
        report, hides = long_run.report(), arguments.hide_verdicts
        if recording.kind == "script" and not script.runs_tests:
            report = with_prediction(report, recording, arguments.gpu)
        is_brief = script.runs_tests and not is_gate  # the waits of assertions would tell nobody anything
        print(f"\n{findings(report, None) if is_brief else summary(report, hides_verdicts=hides)}")
    elif recording.failure:
        failure = Failed(recording.failure.message, exit_code or int(bool(trace) or is_gate))
    if is_gate and not failure:
        failure = _gate(recording, arguments.max_waits, exit_code)
    has_race = any(not race.is_warning for race in recording.races)
    has_failed = has_race or trace_failure(trace) or (script.runs_tests and recording.fault)
    return failure or Failed("", exit_code or int(bool(has_failed)))


def _chosen_script(arguments: argparse.Namespace) -> Script:
    name, *its_arguments = arguments.words[1:] if arguments.words[0] == "--" else arguments.words
    if not arguments.is_module:
        _check_script(Path(name := _find_script(name)))
    script = Script(name, its_arguments, arguments.is_module, arguments.device, arguments.steps)
    for option, value, least in [("--steps", arguments.steps, 1), ("--max-waits", arguments.max_waits, 0)]:
        if value is not None and value < least:
            raise ValueError(f"{option} must be {least} or more")
        if value is not None and arguments.device == "cuda":
            raise ValueError(f"{option} needs --device cpu, which follows each launch and wait as it happens")
    if script.runs_tests and script.n_steps:
        raise ValueError("--steps would end a test in its middle. Leave it out.")
    if arguments.gpu and script.runs_tests:
        raise ValueError("--gpu predicts a script's steps, and tests have none. Leave it out.")
    if arguments.gpu and arguments.device == "cuda":
        raise ValueError(
            "--gpu predicts from a run with --device cpu, and --device cuda measures. Choose one."
        )
    # These must give the same answer beside a GPU.
    is_check = script.runs_tests or script.n_steps or arguments.gpu or arguments.max_waits is not None
    return script._replace(device="cpu") if is_check and script.device == "auto" else script


def _count_missing_steps(recording: Recording, n_wanted: int) -> int:
    find_steps(recording)
    turns = turns_of(recording)
    if len(turns) < 2 or len(recording.ops_enqueued(turns[-1].end)) > 2 * len(turns[-2].ops):
        return n_wanted + 1  # the loop that the script is in has not been found yet
    n_forgotten = max(0, recording.first_step - 1)
    return max(0, n_wanted - (n_forgotten + len(turns) - 1))


def _gate(recording: Recording, limit: int, exit_code: int) -> Failed | None:
    """It passes only if there was something to count."""
    if exit_code or recording.cut_because or recording.fault:
        return Failed("--max-waits cannot pass, because the script did not end well.", exit_code or 1)
    if (n_steps := len(turns := turns_of(recording)) - 1) < 1:
        advice = 'Run more steps, or put `with torch.profiler.record_function("step"):` around each.'
        return Failed(f"--max-waits cannot pass, because no loop on the device was found. {advice}", 1)
    count = counted(n_waits := max_waits(recording), "wait")
    if n_waits > limit:
        return Failed(f"a steady step has {count}, and --max-waits is {limit}.", 1)
    line = next((f" from {span.source}" for span in turns[1].spans if span.source), "")  # says which loop
    print(f"--max-waits {limit} passed: at most {count} a step, in {counted(n_steps, 'steady step')}{line}.")
    return None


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

    scene = Scene(long_run.recording, is_live=True, is_live_script=True, wanted_card=look.gpu)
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
