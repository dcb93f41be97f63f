"""Generation with no screen: text on standard output, progress on standard error."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from streamscope.analysis.report import report
from streamscope.analysis.report_text import summary
from streamscope.cli.imports import large_imports
from streamscope.cli.options import RunOptions, add_run_options
from streamscope.cli.progress import ProgressLine
from streamscope.cli.trace_option import trace_failure, trace_file
from streamscope.common.text import printable
from streamscope.tracing.failures import describe
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Failed, Record

if TYPE_CHECKING:
    from streamscope.llama.generation import Generation


SUMMARY = "stream the model's answer, with no screen"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="- reads standard input")
    parser.add_argument("--json", action="store_true", help="print one object: tokens, text, stop and speeds")
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> Failed | None:
    options = RunOptions.from_arguments(arguments)
    with trace_file(options.trace) as trace, _answer(options, trace) as answer:
        if arguments.json:
            text = "".join(answer)
        else:
            _stream_answer(answer)
    if arguments.json:
        print(_as_json(answer, text))
    return trace_failure(trace)


def _as_json(answer: "Generation", text: str) -> str:
    result = {
        "prompt_tokens": answer.prompt.ids,
        "tokens": answer.tokens,
        "text": text,
        "stop": answer.stop,
        "device": answer.ctx.device.kind,
        "prefill_tok_s": answer.prefill_tok_s,
        "decode_tok_s": answer.decode_tok_s,
        "tokens_per_pass": answer.tokens_per_pass,
    }
    return json.dumps(result)


def generate_and_explain(options: RunOptions, *, hides_verdicts: bool) -> Failed | None:
    """What `watch` does in a pipe or a notebook."""
    records: list[Record] = []
    with trace_file(options.trace) as trace, _answer(options, trace, records) as answer:
        _stream([f"> {options.prompt.strip()}"])
        _stream_answer(answer)
    _stream(["\n", summary(report(Recording(records), with_steps=False), hides_verdicts=hides_verdicts)])
    return trace_failure(trace)


@contextmanager
def _answer(
    options: RunOptions, writer: RecordingWriter | None, kept: list[Record] | None = None
) -> Iterator["Generation"]:
    with ProgressLine() as progress:
        with large_imports():  # slow, so after the file's name has been checked
            from streamscope.cli.prepare import new_chat, prepared

        def sink(records: list[Record]) -> None:
            if writer:
                writer.add(records)
            if kept is not None:
                kept.extend(records)

        try:
            with prepared(new_chat, options, progress, sink if writer or kept is not None else None) as chat:
                progress.clear()
                yield chat.ask(options.prompt)
        except Exception as error:
            sink([describe(error)])
            raise


def _stream_answer(answer: "Generation") -> None:
    _stream(answer)
    if answer.stop == "context":  # the one ending that nobody asked for
        print(
            f"streamscope: stop: context. All its {answer.ctx.params.n_ctx} tokens are used.", file=sys.stderr
        )


def _stream(pieces: Iterable[str]) -> None:
    is_terminal = sys.stdout.isatty()
    try:
        for piece in pieces:
            print(printable(piece) if is_terminal else piece, end="", flush=True)
    finally:
        print()
