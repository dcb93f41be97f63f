"""The live view: starts the engine's process and hands it to the visualizer."""

import os
import sys

from streamscope.cli.generate import generate_and_explain
from streamscope.cli.options import RunOptions
from streamscope.tracing.records import Failed
from streamscope.tracing.summary import summary
from streamscope.tracing.text import printable


def watch(options: RunOptions) -> Failed | None:
    if not _claim_terminal():
        generate_and_explain(options)
        return None

    from streamscope.cli.engine_process import EngineProcess

    with EngineProcess(options) as engine:  # first, so that it loads while Textual is imported
        from streamscope.visualizer.app import StreamscopeApp

        app = StreamscopeApp(engine)
        app.run()

    recording = app.recording
    if recording.tokens:  # the screen is gone; leave what it showed
        print(printable("".join(token.text for token in recording.tokens)), end="\n\n")
        print(printable(summary(recording)))
    return Failed("the screen failed, as shown above", 1) if app.return_code else recording.failure


def _claim_terminal() -> bool:
    """Whether there is a terminal to draw on and to read keys from."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        return False
    if "JPY_PARENT_PID" in os.environ or "matplotlib_inline" in os.environ.get("MPLBACKEND", ""):
        return False  # a notebook's `!command` gets a pseudo-terminal, but nobody can press a key in it
    if not sys.stdin.isatty():  # the prompt came through a pipe
        try:
            os.dup2(os.open("/dev/tty", os.O_RDONLY), sys.stdin.fileno())
        except OSError:
            return False
    return True
