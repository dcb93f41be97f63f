"""A recording in a notebook, which is no terminal."""

import os
from dataclasses import dataclass, field

from streamscope.tracing.file import read_recording
from streamscope.visualizer.bundled import find_recording


@dataclass(frozen=True)
class Timeline:
    svg: str = field(repr=False)

    def _repr_svg_(self) -> str:
        return self.svg


def show(recording: str | os.PathLike[str], *, token: int | None = None, theme: str = "light") -> Timeline:
    """One token's timeline, as a picture for a notebook. `recording` is a file, or a bundled name."""
    # Every command imports this package, and most of them draw nothing.
    from streamscope.visualizer.drawing.palette import PALETTES
    from streamscope.visualizer.export.stills import timeline_still

    if theme not in PALETTES:
        raise ValueError(f"theme must be {' or '.join(map(repr, PALETTES))}, not {theme!r}")
    return Timeline(timeline_still(read_recording(find_recording(recording)), token, theme))
