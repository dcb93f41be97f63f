"""Generation with no screen: text on standard output, progress on standard error."""

import io
import json
import sys
from collections.abc import Iterable

from streamscope.cli.options import RunOptions
from streamscope.cli.progress import ProgressLine
from streamscope.tracing.recording import Recording
from streamscope.tracing.summary import summary
from streamscope.tracing.text import printable


def generate(options: RunOptions, as_json: bool) -> None:
    from streamscope.cli.prepare import prepared  # slow, and not needed for --help

    with ProgressLine() as progress, prepared(options, progress) as (generation, info):
        progress.clear()
        if not as_json:
            _stream(generation)
            return
        text = "".join(generation)
    result = {
        "prompt_tokens": generation.prompt.ids,
        "tokens": generation.tokens,
        "text": text,
        "stop": generation.stop,
        "device": info.device,
        "prefill_tok_s": generation.prefill_tok_s,
        "decode_tok_s": generation.decode_tok_s,
    }
    print(json.dumps(result))


def generate_and_explain(options: RunOptions) -> None:
    """What `watch` does in a pipe or a notebook."""
    from streamscope.cli.prepare import prepared

    recording = Recording()
    with ProgressLine() as progress, prepared(options, progress, recording.extend) as (generation, _):
        progress.clear()
        _stream([f"> {options.prompt.strip()}"])
        _stream(generation)
    _stream(["\n", summary(recording)])


def _stream(pieces: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an emoji must not end a run in an ASCII locale
    is_terminal = sys.stdout.isatty()
    try:
        for piece in pieces:
            print(printable(piece) if is_terminal else piece, end="", flush=True)
    finally:
        print()
