"""A film as an asciicast, version 2: what a terminal would have been sent, and when."""

import json
from collections.abc import Iterator
from itertools import zip_longest

from rich.color import ColorSystem

from streamscope.visualizer.drawing.lines import Line, flat, merged
from streamscope.visualizer.drawing.palette import rich_style
from streamscope.visualizer.export.film import Film

_CLEAR_AND_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[2J\x1b[?25l", "\x1b[?25h"


def to_cast(film: Film, theme: str) -> bytes:
    width, height = film.size
    header = {"version": 2, "width": width, "height": height, "title": f"streamscope: {flat(film.title)}"}
    return "".join(json.dumps(each) + "\n" for each in [header, *_events(film, theme)]).encode()


def _events(film: Film, theme: str) -> Iterator[tuple[float, str, str]]:
    """Only the rows that change are sent. Each token gets a marker, which a player can jump to."""
    yield 0, "o", _CLEAR_AND_HIDE_CURSOR
    clock, step = 0.0, None
    shown: list[Line] = []
    for frame, picture in zip(film.frames, film.pictures(), strict=True):
        if frame.step != step:
            yield clock, "m", f"{film.scene.recording.step_word} {frame.step + 1}"
        rows = enumerate(zip_longest(shown, picture.lines), 1)
        yield (
            clock,
            "o",
            "".join(f"\x1b[{y};1H{_colored(new, theme)}" for y, (old, new) in rows if old != new),
        )
        clock, step, shown = round(clock + frame.seconds, 3), frame.step, picture.lines
    yield clock, "o", _SHOW_CURSOR


def _colored(line: Line, theme: str) -> str:
    return "".join(
        rich_style(style, theme).render(text, color_system=ColorSystem.TRUECOLOR)
        for text, style in merged(line)
    )
