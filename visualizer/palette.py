"""Colours. One colour means one thing everywhere, and nothing is told by colour alone."""

from functools import cache

from rich.color import Color, blend_rgb
from rich.style import Style

PALETTES = {
    "dark": {
        **{
            "background": "#0f131a",
            "panel": "#1c2330",
            "plain": "#d5dce6",
            "dim": "#8b97a8",
            "faint": "#465163",
        },
        **{"brand": "#6cb6ff", "good": "#6fdd8b", "error": "#ff7b72", "depth": "#3d5a80"},
        **{
            "enqueue": "#6fdd8b",
            "wait": "#f2b84b",
            "copy": "#ff7ac6",
            "sample": "#d5dce6",
            "work": "#ff9966",
        },
        **{"product": "#539bf5", "attention": "#b392f0", "small": "#56d4dd"},
    },
    "light": {
        **{
            "background": "#fcfcfa",
            "panel": "#e8ebf0",
            "plain": "#1f2630",
            "dim": "#596575",
            "faint": "#a9b2c0",
        },
        **{"brand": "#0b5cc4", "good": "#17783a", "error": "#c81e2b", "depth": "#9db8dc"},
        **{
            "enqueue": "#17783a",
            "wait": "#a15c00",
            "copy": "#c2257f",
            "sample": "#3a4453",
            "work": "#c2480c",
        },
        **{"product": "#1f66cc", "attention": "#7a48d6", "small": "#0b7a85"},
    },
}
_ALIASES = {"strong": "plain bold", "other": "dim", "drain": "dim"}


@cache
def style_of(ink: str, theme: str) -> Style:
    """An ink is a colour's name, then any of: bold, underline, raised, waited, bar, alternate."""
    palette = PALETTES[theme]
    first, _, rest = ink.partition(" ")
    name, *options = f"{_ALIASES.get(first, first)} {rest}".split()
    color, background = (
        Color.parse(palette[name]),
        Color.parse(
            palette["wait" if "waited" in options else "panel" if "raised" in options else "background"]
        ),
    )
    if "alternate" in options:
        color = Color.from_triplet(blend_rgb(color.get_truecolor(), background.get_truecolor(), 0.22))
    # A bar is reversed, not given a background, so that it is still a bar without colour.
    return Style(
        color=color,
        bgcolor=background,
        reverse="bar" in options,
        bold="bold" in options,
        underline="underline" in options,
    )
