"""The one widget: shows the picture that a view function draws, and repaints only the lines that changed."""

from collections.abc import Callable
from itertools import zip_longest
from typing import ClassVar, get_args

from rich.segment import Segment
from rich.style import Style
from textual.content import Content
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from streamscope.tracing.text import printable
from streamscope.visualizer.ink import Ink, Picture
from streamscope.visualizer.playback import Playback

View = Callable[[Playback, int, int], Picture]  # given the width and the height


class Panel(Widget):
    COMPONENT_CLASSES: ClassVar[set[str]] = {f"ink-{ink}" for ink in get_args(Ink)}
    ALLOW_SELECT = False

    def __init__(self, view: View, playback: Playback, *, id: str, classes: str = "") -> None:
        super().__init__(id=id, classes=classes)
        self._view = view
        self._playback = playback
        self._picture = Picture()
        self._ink_styles: dict[Ink, Style] = {}

    def on_resize(self) -> None:
        self.redraw()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._ink_styles.clear()

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        old, self._picture = self._picture, self._view(self._playback, width, height)
        if self._picture.title != old.title:
            self.border_title = Content(printable(self._picture.title))  # a str would be read as markup
        if self._picture.subtitle != old.subtitle:
            self.border_subtitle = Content(printable(self._picture.subtitle))
        pairs = enumerate(zip_longest(old.lines, self._picture.lines))
        if changed := [Region(0, y, width, 1) for y, (before, after) in pairs if before != after]:
            self.refresh(*changed)

    def render_line(self, y: int) -> Strip:
        line = self._picture.lines[y] if y < len(self._picture.lines) else []
        segments = [Segment(printable(text), self._ink_style(ink)) for text, ink in line]
        return Strip(segments).adjust_cell_length(self.size.width, self._ink_style("plain"))

    def _ink_style(self, ink: Ink) -> Style:
        if ink not in self._ink_styles:
            self._ink_styles[ink] = self.get_component_rich_style(f"ink-{ink}")
        return self._ink_styles[ink]
