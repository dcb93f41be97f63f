"""The palette. One colour means one thing everywhere on the screen."""

from textual.theme import Theme

THEME = Theme(
    name="streamscope",
    primary="#6cb6ff",
    accent="#6cb6ff",
    foreground="#d5dce6",
    background="#10141b",
    surface="#10141b",
    panel="#1c2330",
    success="#6fdd8b",
    error="#ff7b72",
    variables={
        "dim": "#8b97a8",
        "faint": "#465163",
        "enqueue": "#6fdd8b",
        "wait": "#f2b84b",
        "copy": "#ff7ac6",
        "sample": "#d5dce6",
        "product": "#539bf5",
        "attention": "#b392f0",
        "small": "#56d4dd",
    },
)
