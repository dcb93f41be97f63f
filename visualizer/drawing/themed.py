"""What our Textual apps share: the two themes, NO_COLOR and the ASCII mode."""

from collections.abc import Sequence
from typing import TypeVar

from textual.app import App
from textual.filter import LineFilter, NoColor
from textual.theme import Theme

from streamscope.visualizer.drawing.ascii_mode import AsciiOnly
from streamscope.visualizer.drawing.palette import PALETTES

T = TypeVar("T")


class ThemedApp(App[T]):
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
