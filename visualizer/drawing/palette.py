"""Colours. One colour means one thing everywhere, and nothing is told by colour alone."""

from functools import cache

from rich.color import Color, blend_rgb
from rich.style import Style as RichStyle

from streamscope.tracing.records import OpInfo
from streamscope.visualizer.drawing.lines import Style

_DARK_AND_LIGHT = {
    "background": ("#0f131a", "#fcfcfa"),
    "panel": ("#1c2330", "#e8ebf0"),
    "plain": ("#d5dce6", "#1f2630"),
    "dim": ("#8b97a8", "#596575"),
    "faint": ("#465163", "#a9b2c0"),
    "brand": ("#6cb6ff", "#0b5cc4"),
    "good": ("#6fdd8b", "#17783a"),
    "error": ("#ff7b72", "#c81e2b"),
    "depth": ("#3d5a80", "#9db8dc"),
    "predicted": ("#e8e04a", "#8a1fa8"),
    # The phases of a token
    "enqueue": ("#6fdd8b", "#17783a"),
    "wait": ("#f2b84b", "#a15c00"),
    "copy": ("#ff7ac6", "#c2257f"),
    "sample": ("#d5dce6", "#3a4453"),
    "work": ("#ff9966", "#c2480c"),
    # The families of kernels
    "product": ("#539bf5", "#1f66cc"),
    "attention": ("#b392f0", "#7a48d6"),
    "collective": ("#c9d16b", "#6b7400"),
    "small": ("#56d4dd", "#0b7a85"),
}
PALETTES = {
    "dark": {name: dark for name, (dark, _) in _DARK_AND_LIGHT.items()},
    "light": {name: light for name, (_, light) in _DARK_AND_LIGHT.items()},
}
_ALIASES = {"strong": "plain bold", "other": "dim", "frame": "faint"}


def op_style(info: OpInfo) -> Style:
    if info.kind in ("kernel", "graph", "memset"):
        return info.family
    return "wait" if info.kind == "wait" else "copy"


def kernel_styles(table: list[OpInfo]) -> dict[str, Style]:
    return {info.kernel_name or info.title: op_style(info) for info in table}


@cache
def rich_style(style: Style, theme: str) -> RichStyle:
    """A style is a colour's name, then any of: bold, underline, raised, waited, bar, alternate."""
    palette = PALETTES[theme]
    first, _, rest = style.partition(" ")
    name, *options = f"{_ALIASES.get(first, first)} {rest}".split()
    behind = "panel" if "raised" in options else "background"
    color = Color.parse(palette[name])
    background = Color.parse(palette["wait" if "waited" in options else behind])
    if "alternate" in options:
        color = Color.from_triplet(blend_rgb(color.get_truecolor(), background.get_truecolor(), 0.22))
    # A bar is reversed, not given a background, so that it is still a bar without colour.
    return RichStyle(
        color=color,
        bgcolor=background,
        reverse="bar" in options,
        bold="bold" in options,
        underline="underline" in options,
    )
