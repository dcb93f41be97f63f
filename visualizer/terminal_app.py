"""What our Textual apps share: their looks, and how they deal with the terminal and with signals."""

import asyncio
import re
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from rich.cells import cell_len
from rich.segment import Segment
from textual.app import App
from textual.binding import Binding, BindingType
from textual.color import Color
from textual.driver import Driver
from textual.filter import LineFilter, NoColor
from textual.theme import Theme

from streamscope.visualizer.drawing.palette import PALETTES

T = TypeVar("T")
_TIME_TO_CLOSE_S = 5


_STAND_INS = {
    "+": "╭╮╰╯┌┐┘├┤┬┴┼",
    "-": "─╴▔–−┄",
    "|": "│▏▎▊╵╷▌▐",
    "=": "━▃▄▅‖",
    "#": "█▉▋▆▇■▓▀",
    "_": "▁▂▍",
    ".": "·┈░…",
    ":": "⋮▒┊",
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
    """The last thing that happens to a line before it goes to the terminal."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [each if each.text.isascii() else Segment(to_ascii(each.text), *each[1:]) for each in segments]


class TerminalApp(App[T]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+q", "nothing", show=False)]  # Textual would quit

    def __init__(self, *, theme: str, is_ascii: bool) -> None:
        super().__init__()
        self._own_filters: list[LineFilter] = []
        if self.no_color:  # Textual's own filter would only turn the colours grey
            self._own_filters.append(NoColor())
        if is_ascii:
            self._own_filters.append(AsciiOnly())
        for name, colors in PALETTES.items():
            self.register_theme(
                Theme(
                    name,
                    dark=name == "dark",
                    primary=colors["brand"],
                    accent=colors["brand"],
                    foreground=colors["plain"],
                    background=colors["background"],
                    surface=colors["panel"],
                    panel=colors["panel"],
                )
            )
        self.theme = theme

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._own_filters]

    def get_driver_class(self) -> type[Driver]:
        if sys.platform == "win32":
            return super().get_driver_class()
        from streamscope.visualizer.input.driver import SturdyDriver

        return SturdyDriver

    async def run_async(self, **options: Any) -> T | None:
        """A signal closes the app in order. If the terminal takes no output, an alarm ends it instead."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return await super().run_async(**options)
        loop = asyncio.get_running_loop()

        def close(*_: object) -> None:
            signal.alarm(_TIME_TO_CLOSE_S)
            loop.call_soon_threadsafe(self.exit)

        signal.set_wakeup_fd(-1)  # in place of common/interrupts.py, which would leave the terminal as it is
        before = {each: signal.signal(each, close) for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)}
        try:
            return await super().run_async(**options)
        finally:
            signal.alarm(0)
            for each, handler in before.items():
                signal.signal(each, handler)
