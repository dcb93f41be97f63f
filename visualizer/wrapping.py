"""Wraps lines of styled text at spaces, counting terminal cells."""

from rich.console import Console
from rich.text import Text

from streamscope.tracing.text import printable
from streamscope.visualizer.ink import Ink, Line

_CONSOLE = Console()


def wrapped(line: Line, width: int) -> list[Line]:
    inks: dict[str, Ink] = {ink: ink for _, ink in line}
    text = Text.assemble(*((printable(piece).expandtabs(4), ink) for piece, ink in line))
    return [
        [(row.plain[span.start : span.end], inks[str(span.style)]) for span in row.spans]
        for row in text.wrap(_CONSOLE, max(2, width))
    ]
