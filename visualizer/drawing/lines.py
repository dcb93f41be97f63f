"""Lines of styled text, with no markup: whatever a model writes is only ever characters."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from rich.cells import cell_len, set_cell_size

from streamscope.common.text import printable

Style = str  # see palette.rich_style
Line = list[tuple[str, Style]]

_EIGHTHS = " ▏▎▍▌▋▊▉"
LEVELS = " ▁▂▃▄▅▆▇█"
# Joiners, selectors and skin tones. Terminals disagree on the width of what they build, so they are left out.
_COMBINERS = re.compile(
    "[\u00ad\u200b-\u200f\u20e3\ufe00-\ufe0f\ufeff\U0001f3fb-\U0001f3ff\U000e0000-\U000e01ef]"
)


def sanitize(text: str) -> str:
    """Text from a user, a model or a file, made safe to lay out. Newlines stay, for `wrapped`."""
    return _COMBINERS.sub("", printable(text.replace("\r\n", "\n"))).replace("\t", "    ")


def flat(text: str) -> str:
    """The same, on one line."""
    return text if text.isascii() and text.isprintable() else sanitize(text).replace("\n", "\\n")


@lru_cache(maxsize=8192)
def _measured(text: str) -> tuple[str, int]:
    return (safe := flat(text)), cell_len(safe)


def width_of(line: Line) -> int:
    return sum([_measured(text)[1] for text, _ in line])


def fit(text: str, width: int) -> str:
    """Exactly this many cells: padded, or cut with an ellipsis."""
    text = flat(text)
    if cell_len(text) > width > 0:
        return set_cell_size(text, width - 1) + "…"
    return set_cell_size(text, max(0, width))


def fit_path(path: str, width: int) -> str:
    """At most this many cells. The end is kept, since that is where two files' names differ."""
    path = flat(path)
    return path if cell_len(path) <= width else "…" + set_cell_size(path[::-1], width - 1)[::-1]


def crop(line: Line, width: int, padding: Style = "plain") -> Line:
    """Exactly this many cells. Every line passes through here before it is shown, and is sanitized."""
    result: Line = []
    for piece, style in line:
        text, n_cells = _measured(piece)
        if n_cells > width:
            return [*result, (fit(text, width), style)]
        result.append((text, style))
        width -= n_cells
    return [*result, (" " * width, padding)] if width > 0 else result


def spread(left: Line, right: Line, width: int, padding: Style = "plain") -> Line:
    """One part at each edge. The left one gives way."""
    return [*crop(left, width - width_of(right) - 1, padding), (" ", padding), *right] if right else left


def centered(line: Line, width: int) -> Line:
    return [(" " * ((width - width_of(line)) // 2), "plain"), *line]


def first_that_fits(width: int, *lines: Line) -> Line:
    return next((line for line in lines if width_of(line) <= width), lines[-1])


def first_label_that_fits(width: int, *labels: str) -> str:
    """For a row with one character in each cell, where a wide one has no place. It may be empty."""
    return next((label for label in map(flat, labels) if cell_len(label) == len(label) <= width), "")


def bar(fraction: float, width: int) -> str:
    whole, eighths = divmod(round(max(0.0, min(1.0, fraction)) * max(0, width) * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths].strip()).ljust(width)


def meter(fraction: float, width: int, style: Style) -> Line:
    """A bar on a visible track. Anything above zero gets at least a sliver."""
    filled = max(0, min(width, max(round(fraction * width), fraction > 0)))
    return [("━" * filled, style), ("┈" * (width - filled), "faint")]


def merged(cells: Iterable[tuple[str, Style]]) -> Line:
    """Neighbours of one style as one piece, which is far cheaper to draw."""
    return [
        ("".join([text for text, _ in group]), style) for style, group in groupby(cells, key=itemgetter(1))
    ]
