"""A timeline's columns as stretches of time, and the row that labels them."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

from streamscope.tracing.recording import Recording
from streamscope.visualizer.drawing.lines import Style

Cells = list[tuple[str, Style]]  # a row of a timeline: one character for each column
Rows = list[tuple[str, Cells]]  # each with its label

_COLUMNS_BETWEEN_TICKS = 12


@dataclass(frozen=True)
class Axis:
    begin: int
    end: int
    columns: int

    def column(self, time: int) -> int:
        return max(0, min(self.columns - 1, (time - self.begin) * self.columns // (self.end - self.begin)))

    @cached_property
    def intervals(self) -> list[tuple[int, int]]:
        """When each column begins and ends."""
        edges = [self.begin + c * (self.end - self.begin) // self.columns for c in range(self.columns + 1)]
        return [(a, max(b, a + 1)) for a, b in pairwise(edges)]


def ticks(recording: Recording, axis: Axis) -> Cells:
    """Time since the start of the first token in view, and marks: holds, wrong reads, races and a fault."""
    began = recording.steps.latest(axis.begin)
    cells: Cells = [(letter, "dim") for letter in _scale(axis, began.time if began else axis.begin)]
    if len(holds := recording.holds.between(axis.begin, axis.end + 1)) < axis.columns // 12:
        for hold in holds:
            cells = with_mark(cells, axis.column(hold.time), ("‖", "brand"))
    if len(reads := recording.reads.between(axis.begin, axis.end)) < axis.columns // 6:
        for read in reads:
            if read.freshness != "fresh":
                cells = with_mark(cells, axis.column(read.time), ("✗", "error bold"))
    for race in recording.races:
        for time in (race.first_time, race.time):
            if axis.begin <= time < axis.end:
                cells = with_mark(
                    cells, axis.column(time), ("✗", "wait bold" if race.is_warning else "error bar bold")
                )
    if recording.fault and axis.begin <= recording.fault.time <= axis.end:
        cells = with_mark(cells, axis.column(recording.fault.time), ("!", "error bar bold"))
    return cells


def with_mark(scale: Cells, column: int, mark: tuple[str, Style]) -> Cells:
    cells = list(scale)
    for label in re.finditer(r"╵[\d.e+]+( \w+)?", "".join(letter for letter, _ in scale)):
        if label.start() <= column < label.end():  # half a figure would mislead
            cells[label.start() : label.end()] = [(" ", "dim")] * len(label[0])
    cells[column] = mark
    return cells


def cut_at(cells: Cells, column: int) -> Cells:
    """The cells before this column, without the first part of a label that goes on past it."""
    first = column
    if column < len(cells) and cells[column][0] != "▏" and " bar" in (style := cells[column][1]):
        while first > 0 and cells[first - 1][1] == style and cells[first - 1][0] != "▏":
            first -= 1
        if any(
            letter.isalnum()
            for letter, _ in takewhile(lambda cell: cell[1] == style and cell[0] != "▏", cells[column:])
        ):
            return cells[:first] + [(" ", style)] * (column - first)
    return cells[:column]


def _scale(axis: Axis, origin: int) -> str:
    across = axis.end - axis.begin
    if axis.begin - origin > 20 * across:  # every label would read the same
        origin = axis.begin
    round_times = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    gap = next(
        (each for each in round_times if each * axis.columns >= _COLUMNS_BETWEEN_TICKS * across), across
    )
    first = axis.begin + (origin - axis.begin) % gap
    text = ""
    for time in range(first, axis.end, gap):
        column, label = axis.column(time), f"╵{_unrounded(time - origin)}"
        if len(text) <= column <= axis.columns - len(label):
            text = text.ljust(column) + label
    return text.ljust(axis.columns)


def _unrounded(nanoseconds: int) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3), ("ns", 1)):
        if nanoseconds >= scale:
            return f"{nanoseconds / scale:g} {unit}"
    return "0"
