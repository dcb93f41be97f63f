"""`streamscope watch`: starts the engine's process, and hands it to the screen."""

import argparse
import sys
from typing import TYPE_CHECKING

from streamscope.analysis.report import report
from streamscope.analysis.report_text import summary
from streamscope.cli.commands.generate import generate_and_explain
from streamscope.cli.options import RunOptions, add_run_options
from streamscope.cli.screen import add_look_options, show_screen
from streamscope.cli.terminal import Terminal, claim_terminal
from streamscope.cli.trace_option import trace_failure, trace_file
from streamscope.common.text import printable
from streamscope.tracing.failures import FAILURE, describe
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Failed

if TYPE_CHECKING:
    from streamscope.visualizer.live import Engine

SUMMARY = "the live view; with no terminal, the text and where its time went"
_NOT_LINUX = Failed(
    "running a model needs Linux. On Windows use WSL, and on a Mac the Colab notebook.", FAILURE
)
_TOKENS_SUMMARISED = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="- reads standard input")
    add_run_options(parser)
    add_look_options(parser)


def run(arguments: argparse.Namespace) -> Failed | None:
    options = RunOptions.from_arguments(arguments)
    if not claim_terminal():
        return _explain(options, arguments)
    if sys.platform != "linux":
        return _show_live(None, options, arguments)
    from streamscope.cli.child_process import EngineProcess

    # The engine first, so that it loads while Textual is imported.
    with trace_file(options.trace) as trace, EngineProcess(options, trace, Terminal.current()) as engine:
        failure = _show_live(engine, options, arguments)
    return failure or trace_failure(trace)


def _explain(options: RunOptions, look: argparse.Namespace) -> Failed | None:
    try:
        return generate_and_explain(options, hides_verdicts=look.hide_verdicts)
    except BrokenPipeError:
        raise
    except Exception as error:
        failure = describe(error)
        if failure.exit_code != FAILURE:
            return failure
        offer = "The bundled recordings need none of this: streamscope replay"
        return Failed(f"{failure.message}\n{offer}", FAILURE)


def _show_live(engine: "Engine | None", options: RunOptions, look: argparse.Namespace) -> Failed | None:
    from streamscope.visualizer.live import Live
    from streamscope.visualizer.scene import Scene

    recording = Recording([] if engine else [_NOT_LINUX])
    scene = Scene(recording, is_live=True)
    live = Live(engine, scene, options.switches) if engine else None
    failure = show_screen(scene, live, look)
    if recording.tokens and recording.questions:  # the screen is gone; leave what it showed
        answer = recording.tokens.between(recording.questions[-1].time, recording.tokens[-1].time + 1)
        print(printable("".join(token.text for token in answer)), end="\n\n")
        recording.forget_before(recording.steps[max(0, len(recording.steps) - _TOKENS_SUMMARISED)].time)
        print(summary(report(recording, with_steps=False), hides_verdicts=scene.hides_verdicts))
    return failure or recording.failure
