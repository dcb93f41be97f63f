"""The `streamscope` command."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from streamscope.common.interrupts import INTERRUPTED, exit_soon_after_ctrl_c
from streamscope.common.paths import shorten_own_paths
from streamscope.common.text import printable
from streamscope.tracing.failures import describe
from streamscope.tracing.records import Failed

# Each is a module in commands/, with SUMMARY, add_arguments(parser) and run(arguments).
_COMMANDS = (
    "watch",
    "generate",
    "serve",
    "run",
    "replay",
    "report",
    "export",
    "learn",
    "check",
    "kernels",
    "bench",
    "doctor",
)


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that used one would break when a new option began the same way.
    parser = argparse.ArgumentParser(
        prog="streamscope",
        description="Watch a language model run on a stream: queued kernels, the async copy, and the wait.",
        epilog="With no command, streamscope runs `watch`.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"streamscope {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"streamscope.cli.commands.{name}")
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _version() -> str:
    try:
        return version("streamscope")
    except PackageNotFoundError:
        return "(not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words.insert(0, "watch")
    sys.stderr = sys.stderr or io.StringIO()  # it is None if it was closed
    if argv is None:  # this is the whole process
        exit_soon_after_ctrl_c()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an emoji must not end a run in an ASCII locale
    arguments = _parser().parse_args(words)
    failure: Failed | None
    try:
        if sys.stdout is None and words[0] != "export":
            raise OSError("standard output is closed. To ignore the output, send it to /dev/null.")
        failure = arguments.run(arguments)
        print(end="", flush=True)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        _discard_output()
        return 141
    except Exception as error:
        failure = describe(error)
        try:
            print(end="", flush=True)
        except OSError:
            _discard_output()
    if failure and failure.message:
        print(f"streamscope: {printable(shorten_own_paths(failure.message))}", file=sys.stderr)
    return failure.exit_code if failure else 0


def _discard_output() -> None:
    """Or Python would try to write it once more as it exits, and print that error too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
