"""The `streamscope` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from streamscope.cli.failures import describe
from streamscope.cli.generate import generate
from streamscope.cli.options import RunOptions, add_run_options
from streamscope.cli.watch import watch
from streamscope.tracing.records import Failed
from streamscope.tracing.text import printable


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
    live.set_defaults(run=lambda arguments: watch(RunOptions.from_arguments(arguments)))

    plain = command("generate", "stream the model's answer, with no screen")
    plain.add_argument("prompt", metavar="PROMPT", help="- reads standard input")
    plain.add_argument("--json", action="store_true", help="print one object: tokens, text, stop and speeds")
    add_run_options(plain)
    plain.set_defaults(run=lambda arguments: generate(RunOptions.from_arguments(arguments), arguments.json))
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
