"""Wraps lines of styled text at spaces, counting terminal cells."""

from rich.console import Console
from rich.text import Text

from streamscope.visualizer.drawing.lines import Line, merged, sanitize

_CONSOLE = Console()


def wrapped(line: Line, width: int) -> list[Line]:
    text = Text.assemble(*((sanitize(piece), style) for piece, style in merged(line)))
    return [
        [(row.plain[span.start : span.end], str(span.style)) for span in row.spans]
        for row in text.wrap(_CONSOLE, max(2, width))
    ]
