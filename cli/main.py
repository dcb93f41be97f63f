"""The `streamscope` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from streamscope.cli.failures import describe
from streamscope.cli.generate import generate
from streamscope.cli.options import RunOptions, add_run_options
from streamscope.cli.recordings import export, print_report
from streamscope.cli.watch import Look, replay, watch
from streamscope.tracing.records import Failed
from streamscope.tracing.text import printable

_FILE_HELP = "a recording, or the name of a bundled one"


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

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    live = command("watch", "the live view; with no terminal, the text and where its time went")
    live.add_argument("prompt", nargs="?", metavar="PROMPT", help="- reads standard input")
    add_run_options(live)
    _add_look(live)
    live.set_defaults(run=lambda a: watch(RunOptions.from_arguments(a), Look(a.theme, a.ascii)))

    plain = command("generate", "stream the model's answer, with no screen")
    plain.add_argument("prompt", metavar="PROMPT", help="- reads standard input")
    plain.add_argument("--json", action="store_true", help="print one object: tokens, text, stop and speeds")
    add_run_options(plain)
    plain.set_defaults(run=lambda arguments: generate(RunOptions.from_arguments(arguments), arguments.json))

    again = command("replay", "play a recording, compare two, or choose among the bundled ones")
    again.add_argument("files", nargs="*", metavar="FILE", help=_FILE_HELP)
    _add_look(again)
    again.set_defaults(run=lambda a: replay(a.files, Look(a.theme, a.ascii)))

    report = command("report", "say where a recording's time went")
    report.add_argument("file", metavar="FILE", help=_FILE_HELP)
    form = report.add_mutually_exclusive_group()
    form.add_argument("--token", type=int, metavar="N", help="one token in detail, in place of the means")
    form.add_argument("--json", action="store_true", help="print every figure as one object")
    report.set_defaults(run=lambda arguments: print_report(arguments.file, arguments.token, arguments.json))

    convert = command("export", "convert a recording: to .json for Perfetto, or to .svg for a slide")
    convert.add_argument("file", metavar="FILE", help=_FILE_HELP)
    convert.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="its ending chooses the format"
    )
    convert.add_argument("--token", type=int, metavar="N", help="the token that an .svg shows")
    convert.add_argument("--theme", choices=["dark", "light"], default="dark")
    convert.set_defaults(run=lambda a: export(a.file, a.output, a.token, a.theme))
    return parser


def _add_look(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("screen").add_argument
    add("--theme", choices=["dark", "light"], default="dark")
    add("--ascii", action="store_true", help="draw with ASCII characters only")


def _version() -> str:
    try:
        return version("streamscope")
    except PackageNotFoundError:
        return "(not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words.insert(0, "watch")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an emoji must not end a run in an ASCII locale
    arguments = _parser().parse_args(words)
    failure: Failed | None
    try:
        failure = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        failure = describe(error)
    if failure:
        print(f"streamscope: {printable(failure.message)}", file=sys.stderr)
    return failure.exit_code if failure else 0
