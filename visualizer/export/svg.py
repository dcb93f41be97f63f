"""A picture as SVG. Text stays text; bars and borders are drawn, so that they join up in any font."""

import re
from collections.abc import Iterable, Iterator
from xml.sax.saxutils import escape

from rich.cells import cell_len, split_graphemes

from streamscope.visualizer.drawing.lines import Style
from streamscope.visualizer.drawing.palette import PALETTES, rich_style
from streamscope.visualizer.drawing.picture import Picture

_W, _H, _MARGIN = 9, 19, 10  # a cell, in pixels
_FONT = "'Fira Code','DejaVu Sans Mono',Menlo,Consolas,monospace"
_SMOOTH = 'shape-rendering="auto"'  # for curves; crisp edges keep seams out of all else
_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")

# Parts of a cell, as left, top, width and height. These join up with the same glyph beside them.
_STRETCHED = {
    **{glyph: (0, 1 - n / 8, 1, n / 8) for n, glyph in enumerate("▁▂▃▄▅▆▇█", 1)},
    "▔": (0, 0, 1, 1 / 8),
    "─": (0, 0.47, 1, 0.06),
    "━": (0, 0.38, 1, 0.24),
    "░": (0, 0, 1, 1),
    "▒": (0, 0, 1, 1),
}
_OPACITIES = {"░": 0.3, "▒": 0.55}
_SINGLE = {
    **{glyph: (0, 0, n / 8, 1) for n, glyph in enumerate("▏▎▍▌▋▊▉", 1)},
    "│": (0.44, 0, 0.12, 1),
    "╵": (0.44, 0, 0.12, 0.5),
    "╷": (0.44, 0.5, 0.12, 0.5),
    "■": (0.1, 0.3, 0.8, 0.4),
}
# The side, and the top or bottom, that each joins.
_CORNERS = {"╭": (1, 1), "╮": (0, 1), "╰": (1, 0), "╯": (0, 0)}
_PIECES = re.compile(
    rf"([{''.join(_STRETCHED)}])\1*|[{''.join([*_SINGLE, *_CORNERS])}]|[!-~]+(?: [!-~]+)*(?=[ -~]|$)| +"
)


def to_svg(picture: Picture, theme: str = "dark") -> str:
    backgrounds, glyphs = layers(picture, theme)
    return document([*backgrounds, *glyphs], picture.width, len(picture.lines), theme)


def document(elements: Iterable[str], columns: int, rows: int, theme: str) -> str:
    width, height = columns * _W + 2 * _MARGIN, rows * _H + 2 * _MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'style="max-width:100%;font-variant-ligatures:none" font-family="{_FONT}" font-size="14.6" '
        'shape-rendering="crispEdges">'
    )
    color = PALETTES[theme]["background"]
    backdrop = f'<rect width="{width}" height="{height}" rx="8" fill="{color}" {_SMOOTH}/>'
    return "\n".join([opening, backdrop, *elements, "</svg>\n"])


def layers(picture: Picture, theme: str) -> tuple[list[str], list[str]]:
    """The cells' backgrounds, and the glyphs. These go on top, since a letter can reach into the next row."""
    backgrounds: list[str] = []
    glyphs: list[str] = []
    for row, line in enumerate(picture.lines):
        x, y = _MARGIN, _MARGIN + row * _H
        for text, style in line:
            color, behind, look = _appearance(style, theme)
            if text and behind != PALETTES[theme]["background"]:
                backgrounds.append(_rectangle(x, y, (0, 0, cell_len(text), 1), behind))
            for piece in _pieces(text):
                glyphs += _piece(piece, x, y, color, look)
                x += cell_len(piece) * _W
    return backgrounds, glyphs


def _appearance(style: Style, theme: str) -> tuple[str, str, str]:
    """The glyphs' colour, the colour behind them, and the attributes of their text."""
    rich = rich_style(style, theme)
    assert rich.color and rich.bgcolor
    color, behind = rich.color.get_truecolor().hex, rich.bgcolor.get_truecolor().hex
    look = ' font-weight="bold"' if rich.bold else ""
    look += ' text-decoration="underline"' if rich.underline else ""
    return (behind, color, look) if rich.reverse else (color, behind, look)


def _pieces(text: str) -> Iterator[str]:
    """Runs that can be drawn at once. Any other character is placed by itself, whatever the font."""
    done = 0
    for found in [*_PIECES.finditer(text), None]:
        between = text[done : found.start() if found else None]
        yield from (between[begin:end] for begin, end, _ in split_graphemes(between)[0])
        if found:
            done = found.end()
            yield found[0]


def _piece(text: str, x: int, y: int, color: str, look: str) -> Iterator[str]:
    if text[0] in _STRETCHED:
        left, top, _, height = _STRETCHED[text[0]]
        yield _rectangle(x, y, (left, top, len(text), height), color, _OPACITIES.get(text[0], 1))
    elif text in _SINGLE:
        yield _rectangle(x, y, _SINGLE[text], color)
    elif text in _CORNERS:
        side, end = _CORNERS[text]
        middle_x, middle_y = x + _W / 2, y + _H / 2
        curve = f"Q{middle_x} {middle_y} {middle_x} {y + (0.25 + end / 2) * _H}"
        path = f"M{x + side * _W} {middle_y}{curve}V{y + end * _H}"
        yield f'<path d="{path}" stroke="{color}" stroke-width="1.1" fill="none" {_SMOOTH}/>'
    elif text.strip():
        length = f' textLength="{len(text) * _W}"' if text.isascii() and len(text) > 1 else ""
        safe = escape(_NOT_XML.sub("\ufffd", text))
        yield f'<text x="{x}" y="{y + 14}" fill="{color}"{length}{look}>{safe}</text>'


def _rectangle(x: int, y: int, part: tuple[float, ...], color: str, opacity: float = 1) -> str:
    left, top, width, height = part
    translucent = f' opacity="{opacity}"' if opacity < 1 else ""
    return (
        f'<rect x="{x + left * _W:g}" y="{y + top * _H:g}" width="{width * _W:g}" height="{height * _H:g}" '
        f'fill="{color}"{translucent}/>'
    )
