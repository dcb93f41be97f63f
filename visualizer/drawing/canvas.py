"""The one widget: shows a picture, repaints only what changed, and turns the mouse into actions."""

from collections.abc import Callable
from itertools import chain, repeat

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from streamscope.visualizer.drawing.lines import Line
from streamscope.visualizer.drawing.palette import rich_style
from streamscope.visualizer.drawing.picture import Picture, Zone


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, draw: Callable[[int, int], Picture]) -> None:
        super().__init__()
        self._draw = draw
        self.picture = Picture(0, [])
        self._dragged: tuple[Zone, int] | None = None
        self._has_moved = False

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        width, height = self.size
        if width and height:
            old_lines = chain(self.picture.lines, repeat([]))
            self.picture = self._draw(width, height)
            pairs = enumerate(zip(old_lines, self.picture.lines, strict=False))
            changed = [_difference(old, new, y, width) for y, (old, new) in pairs if old != new]
            if changed:
                self.refresh(*changed)

    def render_line(self, y: int) -> Strip:
        theme, lines = self.app.theme, self.picture.lines
        if y >= len(lines) or self.picture.width != self.size.width:
            return Strip.blank(self.size.width, rich_style("plain", theme))
        return Strip(
            [Segment(text, rich_style(style, theme)) for text, style in lines[y]], self.picture.width
        )

    def _zone_at(self, event: events.MouseEvent, kind: str) -> Zone | None:
        for zone in self.picture.zones:
            region = Region(zone.x, zone.y, zone.width, zone.height)
            if getattr(zone, kind) and region.contains(event.x, event.y):
                return zone
        return None

    async def _run(self, action: str, zone: Zone, event: events.MouseEvent, by: float = 0) -> None:
        await self.app.run_action(action.format(x=(event.x - zone.x + 0.5) / zone.width, by=by), self.screen)

    async def on_click(self, event: events.Click) -> None:
        if not self._has_moved and (zone := self._zone_at(event, "click")):
            await self._run(zone.click, zone, event)

    async def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        if zone := self._zone_at(event, "wheel"):
            await self._run(zone.wheel, zone, event, 1)

    async def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        if zone := self._zone_at(event, "wheel"):
            await self._run(zone.wheel, zone, event, -1)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        zone = self._zone_at(event, "drag")
        self._dragged = (zone, event.x) if zone else None
        self._has_moved = False

    async def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._dragged and event.button and event.x != self._dragged[1]:
            zone, last_x = self._dragged
            self._has_moved = True
            self._dragged = zone, event.x
            await self._run(zone.drag, zone, event, (last_x - event.x) / zone.width)

    def on_mouse_up(self) -> None:
        self._dragged = None


def _difference(before: Line, after: Line, y: int, width: int) -> Region:
    """The part of a line between what stayed the same at its two ends."""

    def shared(a: Line, b: Line) -> int:
        n_cells = 0
        for piece, other in zip(a, b, strict=False):
            if piece != other:
                break
            n_cells += cell_len(piece[0])
        return n_cells

    left = shared(before, after)
    return Region(left, y, max(1, width - left - shared(before[::-1], after[::-1])), 1)
