"""A recording in a notebook, which is no terminal."""

import os
from dataclasses import dataclass, field
from html import escape

from streamscope.analysis.files import read_recording
from streamscope.visualizer.bundled import find_recording, shown_names

# A page of its own, so that its keys and styles stay out of the notebook's.
_FRAME = (
    '<iframe sandbox="allow-scripts" title="streamscope" style="width:100%;height:660px;border:0" '
    'srcdoc="{}"></iframe>'
)


@dataclass(frozen=True)
class Timeline:
    """A notebook shows the player if it may run scripts, and otherwise the picture."""

    svg: str = field(repr=False)
    html: str = field(default="", repr=False)

    def _repr_svg_(self) -> str:
        return self.svg

    def _repr_html_(self) -> str:
        return _FRAME.format(escape(self.html))


def show(
    recording: str | os.PathLike[str],
    other: str | os.PathLike[str] | None = None,
    *,
    token: int | tuple[int, int] | None = None,
    theme: str = "light",
    page: str | None = None,
    at: str | None = None,
    gpu: str | None = None,
) -> Timeline:
    """Plays a file or a bundled recording, or compares two. The keywords are `export`'s options."""
    # Every command imports this package, and most of them draw nothing.
    from streamscope.visualizer.drawing.palette import PALETTES
    from streamscope.visualizer.export.film import Film
    from streamscope.visualizer.export.framing import Framing, scene_of, thumbnail
    from streamscope.visualizer.export.html import to_html
    from streamscope.visualizer.export.svg import to_svg

    if theme not in PALETTES:
        raise ValueError(f"theme must be {' or '.join(map(repr, PALETTES))}, not {theme!r}")
    tokens = token if token is None or isinstance(token, tuple | list) else (token, token)
    framing, paths = (
        Framing(page, tokens, at, size=(100, 30)),
        [recording] if other is None else [recording, other],
    )
    recordings, names = [read_recording(find_recording(each)) for each in paths], shown_names(paths)
    picture = thumbnail(scene_of(recordings[:1], names[:1], gpu), tokens and tokens[0])
    film = Film(scene_of(recordings, names, gpu), framing, may_move=True)
    if other or page:
        picture = next(film.pictures())
    return Timeline(to_svg(picture, theme), to_html(film, theme).decode())
