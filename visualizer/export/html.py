"""A film as one page that plays it, with no network.

Each shape is written once, in a group that says in which frames it is shown. The page's script only shows and
hides groups, so no text from a recording ever passes through it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from pathlib import Path
from string import Template

from streamscope.visualizer.drawing.lines import flat
from streamscope.visualizer.drawing.palette import PALETTES
from streamscope.visualizer.export import svg
from streamscope.visualizer.export.film import Film
from streamscope.visualizer.export.framing import SMALLEST, Size

_PHONE_ROWS = 36


def to_html(film: Film, theme: str) -> bytes:
    # With scripts off, what remains is one frame: from the first wait, if there is one.
    waits = (i for i, frame in enumerate(film.frames) if frame.is_landmark and frame.phase == "wait")
    poster, (columns, rows) = next(waits, 0), film.size
    screens = [_screen(film, film.size, theme, poster)]
    if columns > SMALLEST[0]:  # on a phone, the letters of a wide screen would be too small to read
        screens.append(_screen(film, (SMALLEST[0], rows if film.is_timeline else _PHONE_ROWS), theme, poster))
    frames = [[each.seconds, each.step + 1, each.phase, each.is_landmark] for each in film.frames]
    page = Template(_read("player.html")).substitute(
        PALETTES[theme],
        theme=theme,
        title=escape(flat(film.title)),
        word=film.scene.recording.step_word,
        screens="".join(screens),
        frames=escape(json.dumps(frames, separators=(",", ":"))),
        script=_read("player.js"),
    )
    return page.encode()


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _screen(film: Film, size: Size, theme: str, poster: int) -> str:
    layers: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]
    for i, picture in enumerate(film.pictures(size)):
        for flips_of, shapes in zip(layers, svg.layers(picture, theme), strict=True):
            for shape in shapes:
                flips = flips_of[shape]  # the frames at which it appears and disappears, in turn
                flips[-1:] = [i + 1] if flips[-1:] == [i] else [*flips[-1:], i, i + 1]
    return svg.document((group for layer in layers for group in _groups(layer, poster)), *size, theme)


def _groups(flips_of: dict[str, list[int]], poster: int) -> Iterator[str]:
    alike: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for shape, flips in flips_of.items():
        alike[tuple(flips)].append(shape)
    for shared, shapes in alike.items():
        off = "" if sum(frame <= poster for frame in shared) % 2 else ' class="off"'
        yield f'<g data-flips="{" ".join(map(str, shared))}"{off}>{"".join(shapes)}</g>'
