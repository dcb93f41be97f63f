"""The rows of a timeline. A column may hold a nanosecond or a hundred tokens, at the same cost to draw."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from operator import sub
from statistics import mode
from typing import NamedTuple

from rich.cells import cell_len

from streamscope.tracing.breakdown import phase_of
from streamscope.tracing.recording import Recording, Span
from streamscope.tracing.steps import token_number
from streamscope.tracing.track import Op, Track
from streamscope.tracing.units import duration
from streamscope.visualizer.ink import LEVELS, Ink, flat, op_ink

Cells = list[tuple[str, Ink]]

_EXACT_UP_TO = 16  # a column with more operations or calls than this is sampled
_SOLID = 0.88  # a stream that is busier than this gets a bar; any other a block as high as its share
_MARKS = {"attention": "◆", "small": "•", "copy": "↑"}


@dataclass(frozen=True)
class Axis:
    begin: int
    end: int
    columns: int

    def column(self, time: int) -> int:
        return max(0, min(self.columns - 1, (time - self.begin) * self.columns // (self.end - self.begin)))

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        edges = [self.begin + c * (self.end - self.begin) // self.columns for c in range(self.columns + 1)]
        return [(a, max(b, a + 1)) for a, b in pairwise(edges)]


class Column(NamedTuple):
    op: Op | None  # the one that ran longest
    busy: float


def _longest(track: Track, begin: int, end: int) -> int | None:
    first, last = bisect_right(track.ends, begin), bisect_left(track.starts, end)
    if last - first <= 1:
        return first if first < last else None
    if last - first > _EXACT_UP_TO:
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
        last_edge, busy_until = -1, 0
        for c in range(axis.column(track.enqueued[0]), axis.column(track.ends[-1]) + 1 if track.ends else 0):
            begin, end = axis.spans[c]
            before = busy_until if begin == last_edge else track.busy_until(begin)
            last_edge, busy_until = end, track.busy_until(end)
            if (i := _longest(track, begin, end)) is not None:
                result[c] = Column(
                    recording.op(stream, i),
                    result[c].busy + (busy_until - before) / (end - begin),
                )
    return result


def _label(texts: list[str], width: int, fallback: str = "") -> str:
    return next((text for text in map(flat, texts) if cell_len(text) == len(text) <= width), fallback).ljust(
        width
    )


def stream_lane(recording: Recording, streams: list[int], columns: list[Column], axis: Axis) -> Cells:
    """Bars are operations, layers or whole passes, whichever is wide enough to tell apart."""
    n_ops = sum(
        bisect_left(t.starts, axis.end) - bisect_left(t.starts, axis.begin)
        for t in map(recording.tracks.__getitem__, streams)
    )
    density = n_ops / max(1, sum(column.busy > 0 for column in columns))

    def group(column: Column) -> Hashable:
        op = column.op
        if op is None or column.busy < _SOLID:
            return None
        if density < 0.8:
            return op.number
        return (
            (op.position, op.n_tokens, op.info.name if op.info.layer is None else op.info.layer)
            if density < 6
            else op.position
        )

    cells: Cells = []
    for n_bars, (key, members) in enumerate((key, list(members)) for key, members in groupby(columns, group)):
        if key is None or (op := members[len(members) // 2].op) is None:
            cells += map(_partly_busy, members)
            continue
        ink, names = (
            mode(op_ink(each.op.info) for each in members if each.op),
            _bar_names(recording, op, density),
        )
        text = _label(
            [f"▏{name}" for name in names],
            len(members),
            _MARKS.get(ink, "▏" if len(members) > 1 else " "),
        )
        cells += [(letter, f"{ink} bar{' alternate' * (n_bars % 2)}") for letter in text]
    if density < 64:
        for op in _downloads(recording, streams, axis):
            if axis.column(op.start) + 1 >= axis.column(op.end):
                cells[axis.column(op.start)] = ("↓", "copy bar bold")
    return cells


def _bar_names(recording: Recording, op: Op, density: float) -> list[str]:
    if density >= 6:
        number = token_number(recording, op.leads_to, op.enqueued)
        span = f"{op.position}-{op.leads_to - 1}"
        return [f"prompt tokens {span}", span] if op.n_tokens > 1 else [f"token {number}", str(number)]
    if density >= 0.8 and op.info.layer is not None:
        return [f"layer {op.info.layer}", str(op.info.layer)]
    return [f"{op.info.title}, {duration(op.duration)}", op.info.title, op.info.name]


def _partly_busy(column: Column) -> tuple[str, Ink]:
    level, ink = min(7, round(column.busy * 8)), op_ink(column.op.info) if column.op else "faint"
    if ink == "wait":
        return ("┄", ink) if level < 3 else (LEVELS[level], "dim")
    return LEVELS[level], ink


def _downloads(recording: Recording, streams: list[int], axis: Axis) -> Iterator[Op]:
    for stream in streams:
        track = recording.tracks[stream]
        first = bisect_left(track.starts, axis.begin)
        for i, op in enumerate(track.ops[first : bisect_left(track.starts, axis.end)], first):
            if recording.table[op].kind == "download":
                yield recording.op(stream, i)


def family_lanes(recording: Recording, streams: list[int], axis: Axis) -> dict[Ink, Cells] | None:
    """The share of each column that each kind of kernel took. None if there are too many to look at."""
    tracks = [recording.tracks[stream] for stream in streams]
    if (
        sum(bisect_left(t.starts, axis.end) - bisect_left(t.starts, axis.begin) for t in tracks)
        > 8 * axis.columns
    ):
        return None
    times = {family: [0.0] * axis.columns for family in ("product", "attention", "small")}
    width = (axis.end - axis.begin) / axis.columns
    for track in tracks:
        part = slice(bisect_right(track.ends, axis.begin), bisect_left(track.starts, axis.end))
        for op, start, end in zip(track.ops[part], track.starts[part], track.ends[part], strict=True):
            if row := times.get(op_ink(recording.table[op])):
                left, right = (
                    max(0, start - axis.begin) / width,
                    min(axis.columns, (end - axis.begin) / width),
                )
                while left < right:
                    edge = int(left) + 1
                    row[int(left)] += (right if right < edge else edge) - left
                    left = edge
    return {
        family: [(LEVELS[min(6, math.ceil(6 * t))], family) for t in row] for family, row in times.items()
    }


def _main_span(recording: Recording, begin: int, end: int) -> Span | None:
    times = recording.host_times
    first, last = bisect_right(times, begin), bisect_left(times, end)
    if first == last or last - first > _EXACT_UP_TO:
        return recording.span_at((begin + end) // 2)
    return recording.span_at(
        max(pairwise([begin, *times[first:last], end]), key=lambda part: part[1] - part[0])[0]
    )


def _shade(op: Op | None) -> tuple[str, Ink]:
    if op is None:
        return "░", "faint"
    ink = op_ink(op.info)
    return _MARKS.get(ink, "▒"), ink + " alternate" * ((op.info.layer or 0) % 2)


def one_host_lane(calls: Cells, waits: Cells) -> Cells:
    """Where there is no room for two: a wait is the upper half of a cell, and what ran the lower."""
    return [
        call
        if letter != "░" and ink in ("faint", "enqueue")
        else (letter, ink)
        if "bar" in ink
        else ("▄", f"{ink.split()[0]} waited")
        for call, (letter, ink) in zip(calls, waits, strict=True)
    ]


def host_lanes(recording: Recording, running: list[Op | None], axis: Axis) -> tuple[Cells, Cells]:
    """The loop's own calls; and inside them, each wait, shaded by the kernels that it waited for."""
    inner = [_main_span(recording, *span) for span in axis.spans]
    outer = [span.stack[0] if span else None for span in inner]
    if recording.steps.count_at(axis.end) - recording.steps.count_at(axis.begin) < axis.columns // 6:
        for span in recording.spans_begun(
            axis.begin, axis.end
        ):  # a call shorter than a column still gets one
            if (
                span.name in ("decode", "sample")
                and span not in outer[max(0, (c := axis.column(span.begin)) - 1) : c + 2]
            ):
                outer[c] = inner[c] = span

    calls: Cells = []
    for call, members in groupby(outer):
        width = len(list(members))
        if call is None:
            calls += [("─", "faint")] * width
            continue
        ink = "wait" if phase_of(call) == "other" else phase_of(call)
        names = [
            f"▏{call.name}, {duration(call.end - call.begin)}"
            if call.end <= recording.horizon
            else f"▏{call.name}",
            f"▏{call.name}",
            call.name,
        ]
        calls += [
            (letter, f"{ink} bar bold")
            for letter in _label(
                names, width, call.name[: min(width, 3)] if ink != "wait" and call.name.isascii() else ""
            )
        ]

    waits: Cells = []
    for name, columns in groupby(
        range(axis.columns), lambda c: span.name if (span := inner[c]) and span.awaited else None
    ):
        ops = [running[c] for c in columns]
        shading = list(map(_shade, ops))
        is_modelled = recording.info and name in recording.info.modelled
        label = _label(
            [f" {name}{' (modelled)' * bool(is_modelled)} ", f" {name} "], len(ops) * 2 // 3
        ).rstrip()
        label += " " * bool(label)
        waits += (
            [(letter, "wait bar") for letter in label] + shading[len(label) :]
            if name
            else [(" ", "faint")] * len(ops)
        )
    for track in recording.tracks:
        i = bisect_left(track.enqueued, axis.begin)
        while i < len(track.enqueued) and track.enqueued[i] < axis.end:
            if waits[c := axis.column(track.enqueued[i])] == (" ", "faint"):
                waits[c] = ("╷", "enqueue")
            i = bisect_left(track.enqueued, axis.spans[c][1], i + 1)
    return calls, waits


def depth_lanes(
    recording: Recording, streams: list[int], axis: Axis, height: int, least_top: int
) -> tuple[list[Cells], int]:
    """The rows from the top down, and the depth at the top."""
    tracks = [recording.tracks[stream] for stream in streams]
    lasts = [end - 1 for _, end in axis.spans]
    depths = [
        sum(each) for each in zip([0] * axis.columns, *(map(t.depth_at, lasts) for t in tracks), strict=True)
    ]
    top = max(*depths, least_top, 16)
    cells = [(level, "depth") for level in [*LEVELS[0] * 8 * height, *LEVELS, *LEVELS[-1] * 8 * height]]
    eighths = [-(-depth * height * 8 // top) for depth in depths]
    return [[cells[level + 8 * row] for level in eighths] for row in range(1, height + 1)], top
