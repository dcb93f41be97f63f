"""`--trace FILE`, for every command that has it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamscope.common.paths import shorten_own_paths
from streamscope.common.text import printable
from streamscope.tracing.failures import FAILURE
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.records import Failed


@contextmanager
def trace_file(name: str | None) -> Iterator[RecordingWriter | None]:
    """Says at the end what became of a recording that is not whole."""
    if name is None:
        yield None
        return
    writer, has_error = RecordingWriter(Path(name)), True
    try:
        with writer:
            yield writer
        has_error = False
    finally:
        if writer.problem and (writer.has_work or not has_error):  # or else the error says enough
            print(printable(shorten_own_paths(f"streamscope: {name}: {writer.problem}")), file=sys.stderr)


def trace_failure(writer: RecordingWriter | None) -> Failed | None:
    """A recording that was asked for, and is not whole, fails the command."""
    return Failed("", FAILURE) if writer and writer.problem else None
