"""Draws what each program of a learner's kernel loaded and stored, and which elements came out wrong."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray
from rich.columns import Columns
from rich.console import Group
from rich.text import Text

from streamscope.tutorials.checker.accesses import ATOMICS, LOADS, STORES, Accesses, Uses

_COLUMNS, _ROWS = 36, 6  # two maps fit side by side in 80 columns
_SIGNS = "0123456789abcdefghijklmnopqrstuvwyz"  # no x, which would look like the mark
_COLORS = ("cyan", "green", "magenta", "blue")
_NONE, _SEVERAL, _WRONG = (".", "dim"), ("#", "yellow"), ("X", "bold red")

Cell = tuple[str, str]  # a character and its style
Indices = NDArray[np.intp]


def picture(accesses: Accesses) -> Group:
    followed, stopped = accesses.followed, next(iter(accesses.faults), None)
    legend = Text.assemble(
        f"The grid is {accesses.grid}. A digit or a letter is a program, ",
        _SEVERAL,
        " is several, and ",
        _NONE,
        " is none.",
        f" The signs repeat after {len(_SIGNS)} programs.\n" if accesses.n_programs > len(_SIGNS) else "\n",
        _sign(accesses, followed),
        f" marks all that program {accesses.name(followed)} loads. --program N follows another.",
        "" if stopped is None else f"\nProgram {accesses.name(stopped)} was stopped at its fault.",
    )
    return Group("", legend, "", Columns(_maps(accesses), padding=(1, 3), width=_COLUMNS), "")


def _maps(accesses: Accesses) -> Iterator[Text]:
    for name, uses in accesses.uses.items():
        shape = list(accesses.outcome.got[name].shape)
        is_wrong = None if accesses.faults else accesses.outcome.wrong.get(name)
        is_result = uses.is_written.any() or is_wrong is not None
        if prod(shape) > 1 and (uses.count[LOADS].any() or not is_result):
            yield _map(f"loads from {name}", shape, lambda cell, u=uses: _loaders(accesses, u, cell))
        if is_result:
            yield _map(f"stores to {name}", shape, lambda cell, u=uses: _storers(accesses, u, cell))
        if is_wrong is not None:
            marks = is_wrong.flatten().numpy()
            yield _map(f"wrong in {name}", shape, lambda cell, m=marks: _WRONG if m[cell].any() else _NONE)


def _map(title: str, shape: list[int], draw: Callable[..., Cell]) -> Text:
    """The last dimension goes across, and all others down. In a large tensor a cell is several elements."""
    indices = np.arange(prod(shape)).reshape(-1, shape[-1] if shape else 1)
    text = Text.assemble((title, "bold"), f" {shape}")
    for band in np.array_split(indices, min(_ROWS, len(indices))):
        text.append("\n")
        for cell in np.array_split(band, min(_COLUMNS, band.shape[1]), axis=1):
            text.append(*draw(cell.ravel()))
    return text


def _sign(accesses: Accesses, program: int) -> Cell:
    color = _COLORS[program % len(_COLORS)]
    return _SIGNS[program % len(_SIGNS)], f"bold reverse {color}" if program == accesses.followed else color


def _loaders(accesses: Accesses, uses: Uses, cell: Indices) -> Cell:
    if uses.by_followed[LOADS, cell].any():
        return _sign(accesses, accesses.followed)
    return _owner(accesses, uses, LOADS, cell)


def _storers(accesses: Accesses, uses: Uses, cell: Indices) -> Cell:
    if uses.by_followed[STORES, cell].any() and uses.count[STORES, cell].max() == 1:
        return _sign(accesses, accesses.followed)
    return _owner(accesses, uses, STORES if uses.count[STORES, cell].any() else ATOMICS, cell)


def _owner(accesses: Accesses, uses: Uses, kind: int, cell: Indices) -> Cell:
    counts = uses.count[kind, cell]
    if counts.max() == 1:
        return _sign(accesses, int(uses.first[kind, cell[counts.argmax()]]))
    return _SEVERAL if counts.any() else _NONE
