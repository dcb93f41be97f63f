"""`streamscope serve`: opens the port, starts the engine's process, and shows or logs what that does."""

import argparse
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from streamscope.analysis.details_text import serving_lines
from streamscope.analysis.requests import serving_figures
from streamscope.cli.live.protocol import LISTENING
from streamscope.cli.options import RunOptions, ServeOptions, add_engine_options, add_switches, count_up_to
from streamscope.cli.progress import ProgressLine
from streamscope.cli.screen import add_look_options, show_screen
from streamscope.cli.terminal import Terminal, claim_terminal
from streamscope.cli.trace_option import trace_failure, trace_file
from streamscope.common.interrupts import INTERRUPTED, take_time_after_ctrl_c
from streamscope.common.switches import SWITCHES, EngineSwitches, Switches, described
from streamscope.common.text import printable
from streamscope.common.traffic import TRAFFIC
from streamscope.serving.access import Access, listen
from streamscope.tracing.failures import FAILURE
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Failed, Status

if TYPE_CHECKING:
    from streamscope.cli.child_process import EngineProcess

SUMMARY = (
    "an OpenAI-compatible server, with its batch on the screen; with no terminal, a line for each request"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, "the most tokens of a prompt with its answer")
    add = parser.add_argument_group("server").add_argument
    add("--port", type=count_up_to(65535, 0), default=8000, metavar="N", help="0 takes any (default: 8000)")
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="0.0.0.0 opens it to the network, with a key")
    add("--api-key", metavar="KEY", help="(default: $STREAMSCOPE_API_KEY, or with --host a new one)")
    add(
        "--max-waiting",
        type=count_up_to(512, 0),
        default=256,
        metavar="N",
        help="requests that may wait for a full batch (default: %(default)s)",
    )
    add("--save-text", action="store_true", help="keep the clients' prompts and answers in a recording")
    add("--traffic", choices=list(TRAFFIC), help="begin with this built-in traffic")
    add("--scheduler", metavar="FILE", help="run your own scheduler and block manager in place of ours")
    add_switches(parser, described(EngineSwitches) | {"weights": SWITCHES["weights"]})
    add_look_options(parser)


def run(arguments: argparse.Namespace) -> Failed | None:
    if sys.platform != "linux":
        return Failed(
            "running a model needs Linux. To see a server here: streamscope replay continuous", FAILURE
        )
    from streamscope.cli.child_process import EngineProcess

    switches = EngineSwitches(**{name: getattr(arguments, name) for name in described(EngineSwitches)})
    options = RunOptions(**{name: getattr(arguments, name) for name in vars(RunOptions())})
    options = replace(options, prompt="1", raw=True, switches=Switches(weights=arguments.weights))
    key = os.environ.get("STREAMSCOPE_API_KEY") or None if arguments.api_key is None else arguments.api_key
    listener, access = listen(arguments.host, arguments.port, key)
    listener.set_inheritable(True)
    terminal = Terminal.current() if claim_terminal() else None
    limits = arguments.max_waiting, arguments.save_text, arguments.traffic, arguments.scheduler
    serving = ServeOptions(switches, access, listener.fileno(), *limits, bool(terminal or options.trace))
    with (
        listener,
        trace_file(options.trace) as trace,
        EngineProcess(options, trace, terminal, serving) as engine,
    ):
        listener.close()  # the engine has its own
        address = _address(access, is_key_new=key is None)
        failure = _show(engine, switches, address, arguments) if terminal else _log(engine, address)
    return failure or trace_failure(trace)


def _address(access: Access, *, is_key_new: bool) -> str:
    """A key of the user's own is never shown: the screen may be on a projector, and a log may be kept."""
    return access.url + (f" with the key {access.key}" if access.key and is_key_new else "")


def _show(
    engine: "EngineProcess", switches: EngineSwitches, address: str, look: argparse.Namespace
) -> Failed | None:
    from streamscope.visualizer.live import LiveServer
    from streamscope.visualizer.scene import Scene

    yours = ", ".join(Path(each).name for each in [look.scheduler, *look.kernel] if each)  # for the header
    scene = Scene(recording := Recording(), is_live=True, address=address, name=yours)
    failure = show_screen(scene, LiveServer(engine, scene, switches), look)
    recording.extend(engine.close_server())
    if recording.tokens:  # the screen is gone; leave its figures
        served = serving_figures(recording, recording.steps[0].time, recording.horizon)
        print(*serving_lines(served._asdict()), sep="\n")
    return failure or recording.failure


def _log(engine: "EngineProcess", address: str) -> Failed | None:
    signals, is_listening, failure, problem = list[int](), False, None, None
    take_time_after_ctrl_c()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    with ProgressLine() as progress:
        while not (engine.has_ended or failure):
            is_last = bool(signals)
            for record in engine.close_server() if is_last else engine.poll(0.1):
                match record:
                    case Status(text) if is_listening:
                        _say(f"{datetime.now():%H:%M:%S} {text}")
                    case Status(text) if text == LISTENING:
                        is_listening = True
                        progress.clear()
                        _say(f"Listening on {address}")
                    case Status(text, fraction):
                        progress(text, fraction)
                    case Failed():
                        failure = record
            if engine.problem != problem:
                _say(f"The server goes on, but {(problem := engine.problem)}.")
            if is_last:
                break
    return failure or (Failed("", INTERRUPTED) if signal.SIGINT in signals else None)


def _say(line: str) -> None:
    with suppress(OSError):  # a log that cannot be written is no reason to drop the clients
        print(printable(line), flush=True)
