"""A rectangle of styled text with places to click, and the few ways of putting rectangles together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from streamscope.visualizer.drawing.lines import Line, Style, crop, merged, width_of

_WAVY = str.maketrans("─│", "~┊")


class Zone(NamedTuple):
    """A click here runs a Textual action. `{x}` in it becomes how far across the zone the click was."""

    x: int
    y: int
    width: int
    height: int
    click: str = ""
    wheel: str = ""  # `{by}` is 1 for a turn up, and -1 for one down
    drag: str = ""  # `{by}` is the share of the zone's width

    def moved(self, x: int, y: int) -> "Zone":
        return self._replace(x=self.x + x, y=self.y + y)


class Button(NamedTuple):
    line: Line
    action: str = ""


@dataclass(frozen=True)
class Picture:
    """Each line is exactly `width` cells."""

    width: int
    lines: list[Line]
    zones: list[Zone] = field(default_factory=list)


def picture(lines: Sequence[Line], width: int, height: int, zones: Sequence[Zone] = ()) -> Picture:
    rows = [*lines, *[[]] * (height - len(lines))][: max(0, height)]
    return Picture(width, [crop(line, width) for line in rows], [zone for zone in zones if zone.y < height])


def buttons(row: Sequence[Button], x: int = 0, y: int = 0) -> tuple[Line, list[Zone]]:
    zones = []
    for line, action in row:
        if action:
            zones.append(Zone(x, y, width_of(line), 1, action))
        x += width_of(line)
    return [piece for line, _ in row for piece in line], zones


def beside(*parts: Picture) -> Picture:
    zones, x = [], 0
    for part in parts:
        zones += [zone.moved(x, 0) for zone in part.zones]
        x += part.width
    return Picture(x, [list(chain(*row)) for row in zip(*(part.lines for part in parts), strict=True)], zones)


def stacked(*parts: Picture) -> Picture:
    result = Picture(parts[0].width, [])
    for part in parts:
        result.zones.extend(zone.moved(0, len(result.lines)) for zone in part.zones)
        result.lines.extend(part.lines)
    return result


def boxed(
    lines: Sequence[Line],
    width: int,
    height: int,
    title: str | Line = "",
    note: str | Line = "",
    footer: Line | None = None,
    zones: Sequence[Zone] = (),
) -> Picture:
    """The lines get `width - 4` by `height - 2` cells. Title, note and footer go in the border."""
    inside = picture(lines, width - 4, height - 2, zones)
    top = _edge("╭", _as_line(title, "strong"), _as_line(note, "dim"), "╮", width)
    body: list[Line] = [[("│ ", "frame"), *line, (" │", "frame")] for line in inside.lines]
    rows = [top, *body, _edge("╰", footer or [], [], "╯", width)]
    return Picture(width, rows[: max(0, height)], [zone.moved(2, 1) for zone in inside.zones])


def as_predicted(plain: Picture) -> Picture:
    """Every box gets a wavy frame and the word, so that even a part of a grey picture shows it."""

    def wavy(frame: str) -> str:
        return frame.replace("─" * 13 + "╯", "─ predicted ─╯").translate(_WAVY)

    lines = [
        [(wavy(text), "predicted") if style == "frame" else (text, style) for text, style in merged(line)]
        for line in plain.lines
    ]
    return Picture(plain.width, lines, plain.zones)


def _as_line(text: str | Line, style: Style) -> Line:
    if isinstance(text, list):
        return text
    return [(text, style)] if text else []


def _edge(first: str, left: Line, right: Line, last: str, width: int) -> Line:
    """The part on the right is left out if there is no room for both."""
    gap = (" ", "faint")
    left = [gap, *crop(left, min(width_of(left), width - 6)), gap] if left else []
    room = width - 4 - width_of(left)
    right = [gap, *right, gap] if right and width_of(right) + 2 < room else []
    rule = "─" * (room - width_of(right))
    return crop([(first + "─", "frame"), *left, (rule, "frame"), *right, ("─" + last, "frame")], width)
