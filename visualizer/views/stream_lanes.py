"""A timeline's rows for the streams. A column costs the same to draw for a nanosecond or a hundred tokens."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from itertools import groupby
from operator import sub
from statistics import mode
from typing import NamedTuple

from streamscope.analysis.steps import token_number
from streamscope.common.units import counted, duration
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Place
from streamscope.tracing.track import Op, Track
from streamscope.visualizer.drawing.lines import LEVELS, Style, first_label_that_fits
from streamscope.visualizer.drawing.palette import op_style
from streamscope.visualizer.views.axis import Axis, Cells

EXACT_UP_TO = 16  # a column with more operations or calls than this is sampled
# In operations to a column: where bars become layers, where passes, and where copies lose their mark.
_LAYERS_FROM, _PASSES_FROM, _NO_COPIES_FROM = 0.8, 6, 64
_SOLID = 0.88  # a stream that is busier than this gets a bar; any other a block as high as its share
MARKS = {"attention": "◆", "collective": "↔", "small": "•", "copy": "↑"}
NOT_IN_FILE = ("?", "faint")
_SHORTEST_NAME = 9


class Column(NamedTuple):
    op: Op | None  # the one that ran longest
    busy: float


def _longest(track: Track, begin: int, end: int) -> int | None:
    first, last = bisect_right(track.ends, begin), bisect_left(track.starts, end)
    if last - first <= 1:
        return first if first < last else None
    if last - first > EXACT_UP_TO:
        sampled = [min(last - 1, bisect_right(track.ends, begin + (end - begin) * i // 4)) for i in (1, 2, 3)]
        return max(sampled, key=lambda i: track.ends[i] - track.starts[i])
    starts, ends = track.starts[first:last], track.ends[first:last]
    starts[0], ends[-1] = max(starts[0], begin), min(ends[-1], end)
    overlaps = list(map(sub, ends, starts))
    return first + overlaps.index(max(overlaps))


def columns_of(recording: Recording, streams: list[int], axis: Axis) -> list[Column]:
    """For streams that follow one another, as after a change of switches."""
    result = [Column(None, 0.0)] * axis.columns
    for stream in streams:
        track = recording.tracks[stream]
        if not track.ends:
            continue
        last_edge, busy_until = -1, 0
        for c in range(axis.column(track.enqueued[0]), axis.column(track.ends[-1]) + 1):
            begin, end = axis.intervals[c]
            before = busy_until if begin == last_edge else track.busy_until(begin)
            last_edge, busy_until = end, track.busy_until(end)
            if (i := _longest(track, begin, end)) is not None:
                busy = result[c].busy + (busy_until - before) / (end - begin)
                result[c] = Column(recording.op(stream, i), busy)
    return result


def _n_started(recording: Recording, streams: list[int], axis: Axis) -> int:
    return sum(len(recording.tracks[stream].started_between(axis.begin, axis.end)) for stream in streams)


def stream_lane(recording: Recording, streams: list[int], columns: list[Column], axis: Axis) -> Cells:
    """Bars are operations, layers or whole passes, whichever is wide enough to tell apart."""
    density = _n_started(recording, streams, axis) / max(1, sum(column.busy > 0 for column in columns))

    def bar_of(column: Column) -> Hashable:
        op = column.op
        if op is None or column.busy < _SOLID:
            return None
        if density < _LAYERS_FROM:
            return op.number
        if not op.n_tokens:  # it is of no pass, and so has no layer or token
            return op.info.title if density < _PASSES_FROM else op_style(op.info)
        if density < _PASSES_FROM:
            return op.position, op.n_tokens, op.info.name if op.info.layer is None else op.info.layer
        return op.position

    copies = _copy_columns(recording, streams, axis) if density < _NO_COPIES_FROM else []
    cells: Cells = []
    for i, (key, group) in enumerate(groupby(columns, bar_of)):
        members = list(group)
        width, op = len(members), members[len(members) // 2].op
        if key is None or op is None:
            cells += map(_partly_busy, members)
            continue
        style = mode(op_style(each.op.info) for each in members if each.op)
        names = _bar_names(recording, op, density) if op.n_tokens else _kernel_names(members)
        labels = [f"▏{name}" for name in names]
        room = min([width, *(c - len(cells) for c in copies if c > len(cells))])  # up to a copy's mark
        label = first_label_that_fits(room, *labels) or MARKS.get(style, "▏" if width > 1 else " ")
        look = "bar alternate" if i % 2 else "bar"
        cells += [(letter, f"{style} {look}") for letter in label.ljust(width)]
    for c in copies:
        cells[c] = ("↓", "copy bar bold")
    return cells


def _bar_names(recording: Recording, op: Op, density: float) -> list[str]:
    if density >= _PASSES_FROM and (recording.is_server or recording.guesses):
        return [counted(op.n_tokens, "token"), str(op.n_tokens)]
    if density >= _PASSES_FROM:
        number = token_number(recording, op.leads_to, op.enqueued)
        span = f"{op.position}-{op.leads_to - 1}"
        return [f"prompt tokens {span}", span] if op.n_tokens > 1 else [f"token {number}", str(number)]
    if density >= _LAYERS_FROM and op.info.layer is not None:
        return [f"layer {op.info.layer}", str(op.info.layer)]
    return [f"{op.info.title}, {duration(op.duration)}", op.info.title, op.info.name]


def _kernel_names(bar: list[Column]) -> list[str]:
    """In a program's stream a bar has a name only if all of it is one kernel. A long name is cut."""
    ops = {column.op for column in bar if column.op}
    title, *others = {op.info.title for op in ops}
    timed = [f"{title}, {duration(op.duration)}" for op in ops if len(ops) == 1]
    shortened = title[: len(bar) - 2] + "…" if len(bar) > _SHORTEST_NAME else title
    return [] if others else [*timed, title, shortened]


def mark_standstills(recording: Recording, stream: int, cells: Cells, axis: Axis) -> None:
    """Where a stream has work but runs none: it waits for another stream, or the file cannot say."""
    track = recording.tracks[stream]
    for c, (begin, end) in enumerate(axis.intervals):
        if cells[c][0] == " " and "bar" not in cells[c][1] and track.depth_at(time := (begin + end) // 2):
            awaited = recording.dependencies.get(
                Place(stream, track.first + bisect_right(track.ends, time) + 1)
            )
            if awaited and (op := recording.op_before(awaited)) and op.end > time:
                cells[c] = ("┄", "wait")
            elif recording.unexplained_in(time, time + 1):
                cells[c] = NOT_IN_FILE


def _partly_busy(column: Column) -> tuple[str, Style]:
    level, style = min(7, round(column.busy * 8)), op_style(column.op.info) if column.op else "faint"
    if column.op and not column.op.n_tokens:  # a program's only kernel may be a thousandth of a column
        level = max(1, level)
    if style == "wait":
        return ("┄", style) if level < 3 else (LEVELS[level], "dim")
    return LEVELS[level], style


def _copy_columns(recording: Recording, streams: list[int], axis: Axis) -> list[int]:
    """Where a copy to the host is too short to have a bar of its own."""
    columns = []
    for stream in streams:
        track = recording.tracks[stream]
        started = track.started_between(axis.begin, axis.end)
        for i, op in enumerate(track.ops[started.start : started.stop], started.start):
            if recording.table[op].kind == "download":
                column = axis.column(track.starts[i])
                if axis.column(track.ends[i]) <= column + 1:
                    columns.append(column)
    return columns


def family_lanes(recording: Recording, streams: list[int], axis: Axis) -> dict[Style, Cells]:
    """The share of each column that each kind of kernel took. Empty if there are too many to look at."""
    if _n_started(recording, streams, axis) > 8 * axis.columns:
        return {}
    times = {family: [0.0] * axis.columns for family in ("product", "attention", "small")}
    width = (axis.end - axis.begin) / axis.columns
    for track in (recording.tracks[stream] for stream in streams):
        part = slice(bisect_right(track.ends, axis.begin), bisect_left(track.starts, axis.end))
        for op, start, end in zip(track.ops[part], track.starts[part], track.ends[part], strict=True):
            if row := times.get(op_style(recording.table[op])):
                left = max(0, start - axis.begin) / width
                right = min(axis.columns, (end - axis.begin) / width)
                while left < right:
                    edge = int(left) + 1
                    row[int(left)] += (right if right < edge else edge) - left
                    left = edge
    return {
        family: [(LEVELS[min(6, math.ceil(6 * t))], family) for t in row] for family, row in times.items()
    }


def depth_lanes(
    recording: Recording, streams: list[int], axis: Axis, height: int, least_top: int
) -> tuple[list[Cells], int]:
    """The rows from the top down, and the depth at the top."""
    tracks = [recording.tracks[stream] for stream in streams]
    depths = [sum([track.depth_at(end - 1) for track in tracks]) for _, end in axis.intervals]
    top = max(*depths, least_top, 16)
    eighths = [math.ceil(depth * height * 8 / top) for depth in depths]
    # Looked up, since there are thousands of cells: by how far a column reaches above a row's floor.
    cell = {reach: (LEVELS[max(0, min(8, reach))], "depth") for reach in range(-8 * height, 8 * height + 1)}
    return [[cell[level - 8 * row] for level in eighths] for row in reversed(range(height))], top
