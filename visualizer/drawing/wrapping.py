"""Wraps lines of styled text at spaces, counting terminal cells."""

from rich.console import Console
from rich.text import Text

from streamscope.visualizer.drawing.lines import Line, crop, merged, sanitize, width_of

_CONSOLE = Console()


def wrapped(line: Line, width: int) -> list[Line]:
    text = Text.assemble(*((sanitize(piece), style) for piece, style in merged(line)))
    return [
        [(row.plain[span.start : span.end], str(span.style)) for span in row.spans]
        for row in text.wrap(_CONSOLE, max(2, width))
    ]


def first_lines(lines: list[Line], n_lines: int, width: int) -> list[Line]:
    """A text that is cut short says so."""
    if len(lines) <= n_lines or n_lines < 1:
        return lines[:n_lines]
    last = lines[n_lines - 1]
    return [*lines[: n_lines - 1], [*last, ("…", "dim")] if width_of(last) < width else crop(last, width - 1)]
