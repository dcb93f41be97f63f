"""The ASCII mode: the last thing that happens to a line before it goes to the terminal."""

import re

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

_STAND_INS = {
    "+": "╭╮╰╯┌┐┘├┤┬┴┼",
    "-": "─╴▔–−┄",
    "|": "│▏▎▊╵╷▌▐",
    "=": "━▃▄▅‖",
    "#": "█▉▋▆▇■▓▀",
    "_": "▁▂▍",
    ".": "·┈░…",
    ":": "⋮▒",
    ">": "▶→›»↳",
    "<": "←≤◀",
    "v": "↓▼",
    "^": "↑▲",
    "*": "✓●◆",
    "o": "○◐•",
    "x": "✗×",
    "%": "↔",
    "`": "└",
    "u": "µ",
    "~": "±",
    "/": "␊",
}
_TO_ASCII = {ord(glyph): stand_in for stand_in, glyphs in _STAND_INS.items() for glyph in glyphs}
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def to_ascii(text: str) -> str:
    """The same number of cells."""
    return _NOT_ASCII.sub(lambda found: "?" * cell_len(found[0]), text.translate(_TO_ASCII))


class AsciiOnly(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [each if each.text.isascii() else Segment(to_ascii(each.text), *each[1:]) for each in segments]
