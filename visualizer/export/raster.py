"""A film as PNG or GIF: the SVG of each frame, turned into pixels. It needs the `pictures` extra."""

import io
from importlib.util import find_spec
from pathlib import Path

from streamscope.visualizer.drawing.palette import PALETTES
from streamscope.visualizer.drawing.picture import Picture
from streamscope.visualizer.export.film import Film
from streamscope.visualizer.export.svg import to_svg

MOST_CELLS_OF_A_GIF = 3_000_000  # of all its frames, which Pillow holds in memory at once
_PNG_ZOOM = 2  # for a projector


def check_installed() -> None:
    if missing := [name for name in ("resvg_py", "PIL", "matplotlib") if not find_spec(name)]:
        raise OSError(
            f"a .png or .gif needs the pictures extra, and {missing[0]} is not installed. "
            "In streamscope's folder, run: pip install '.[pictures]'"
        )


def to_png(film: Film, theme: str) -> bytes:
    return _pixels(next(film.pictures()), theme, _PNG_ZOOM)


def to_gif(film: Film, theme: str) -> bytes:
    from PIL import Image

    width, height = film.size
    if len(film.frames) > (most := MOST_CELLS_OF_A_GIF // (width * height)):
        raise ValueError(
            f"a .gif of {width}x{height} has at most {most:,} frames, not {len(film.frames):,}. "
            "Choose fewer tokens, a smaller size, or .html."
        )
    # One palette for all frames, or what stands still would flicker and be stored again.
    palette = Image.new("P", (1, 1))
    palette.putpalette(_gif_palette(theme))
    first, *rest = (
        Image.open(io.BytesIO(_pixels(picture, theme, 1)))
        .convert("RGB")
        .quantize(palette=palette, dither=Image.Dither.NONE)
        for picture in film.pictures()
    )
    file, durations = io.BytesIO(), [round(1000 * frame.seconds) for frame in film.frames]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()


def _gif_palette(theme: str) -> bytes:
    """Each of the theme's colours, in steps towards the background: for the edges of letters, and shading."""
    colors = {name: bytes.fromhex(color[1:]) for name, color in PALETTES[theme].items()}
    behind, inks = colors.pop("background"), dict.fromkeys(colors.values())
    n_steps = 254 // len(inks)
    return behind + bytes(
        round(back + (ink - back) * step / n_steps)
        for color in inks
        for step in range(1, n_steps + 1)
        for ink, back in zip(color, behind, strict=True)
    )


def _pixels(picture: Picture, theme: str, zoom: int) -> bytes:
    """matplotlib is here for its copy of the font, so that a system with no fonts still gets letters."""
    import resvg_py

    matplotlib = find_spec("matplotlib")
    assert matplotlib and matplotlib.origin
    fonts = Path(matplotlib.origin).parent.glob("mpl-data/fonts/ttf/DejaVuSans*.ttf")
    background = PALETTES[theme]["background"]
    return resvg_py.svg_to_bytes(
        to_svg(picture, theme), background=background, zoom=zoom, font_files=sorted(map(str, fonts))
    )
