"""A timeline's rows for the host: its calls, and under them its waits and launches."""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import groupby, pairwise

from streamscope.analysis.phases import phase_of
from streamscope.common.units import duration
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import Op
from streamscope.visualizer.drawing.lines import Style, first_label_that_fits
from streamscope.visualizer.drawing.palette import op_style
from streamscope.visualizer.views.axis import Axis, Cells, Rows
from streamscope.visualizer.views.stream_lanes import EXACT_UP_TO, MARKS, Column

BLANK, LAUNCH, IDLE = (" ", "faint"), ("╷", "enqueue"), ("░", "faint")
PHASE_MARKS = {"enqueue": "»", "copy": "↓", "sample": "*"}  # where there is no room for a name
_WIDE = 8


def busiest_operations(of_streams: list[list[Column]], axis: Axis) -> list[Op | None]:
    """For each column, what the device mostly ran, on any stream."""
    busiest = [max(column, key=lambda each: each.busy) for column in zip(*of_streams, strict=True)]
    return [each.op if each.busy >= 0.5 else None for each in busiest] or [None] * axis.columns


def rows_of(recording: Recording, running: list[Op | None], axis: Axis, *, has_room: bool) -> Rows:
    """The loop's own calls; and under them, each wait, shaded by the kernels that it waited for."""
    inner = [_main_span(recording, *interval) for interval in axis.intervals]
    outer = [span.stack[0] if span else None for span in inner]
    # While the tokens can be told apart, a call that is shorter than a column still gets one.
    n_steps = recording.steps.count_at(axis.end) - recording.steps.count_at(axis.begin)
    if n_steps < axis.columns // 2:
        kinds = ("enqueue", "sample") if n_steps < axis.columns // 6 else ("enqueue",)
        for span in recording.spans_begun(axis.begin, axis.end):
            c = axis.column(span.begin)
            if span.kind in kinds and span not in outer[max(0, c - 1) : c + 2]:
                outer[c] = inner[c] = span
    waits = shaded_waits(recording, inner, running)
    if not has_room:  # a call is named only where no wait covers it
        uncovered = [call if wait == BLANK else None for call, wait in zip(outer, waits, strict=True)]
        return [("host", _as_one(_calls(recording, uncovered), waits))]
    _mark_launches(recording, waits, axis)
    return [("host", _calls(recording, outer)), ("", waits)]


def _as_one(calls: Cells, waits: Cells) -> Cells:
    """A wait is the upper half of a cell, and what ran the lower."""
    cells = []
    for call, (letter, style) in zip(calls, waits, strict=True):
        if (letter, style) == BLANK:
            cells.append(call)
        elif "bar" in style:
            cells.append((letter, style))
        else:
            cells.append(("▄", f"{style.split()[0]} waited"))
    return cells


def _main_span(recording: Recording, begin: int, end: int) -> Span | None:
    times = recording.host.times
    first, last = bisect_right(times, begin), bisect_left(times, end)
    if first == last or last - first > EXACT_UP_TO:
        return recording.span_at((begin + end) // 2)
    longest_begins, _ = max(pairwise([begin, *times[first:last], end]), key=lambda part: part[1] - part[0])
    return recording.span_at(longest_begins)


def _calls(recording: Recording, outer: list[Span | None]) -> Cells:
    cells: Cells = []
    for call, columns in groupby(outer):
        width = len(list(columns))
        if call is None:
            cells += [("─", "faint")] * width
            continue
        style = "wait" if phase_of(call) == "other" else phase_of(call)
        labels = [f"▏{call.name}", call.name]
        if call.end <= recording.horizon:
            labels.insert(0, f"▏{call.name}, {duration(call.end - call.begin)}")
        if style != "wait":
            labels.append(PHASE_MARKS.get(style, ""))
        cells += [
            (letter, f"{style} bar bold") for letter in first_label_that_fits(width, *labels).ljust(width)
        ]
    return cells


def shaded_waits(recording: Recording, inner: list[Span | None], running: list[Op | None]) -> Cells:
    cells: Cells = []
    waits = [span if span and span.awaited else None for span in inner]
    widths = Counter(waits)  # narrow waits of one name are drawn as one, and a wide one never is

    def bar_of(wait: Span | None) -> tuple[str, Span | None]:
        return (wait.name, wait if widths[wait] >= _WIDE else None) if wait else ("", None)

    for (name, own), columns in groupby(waits, bar_of):
        width = len(list(columns))
        if not name:
            cells += [BLANK] * width
            continue
        labels = [f" {name} "]
        if recording.info and name in recording.info.modelled:
            labels.insert(0, f" {name} (modelled) ")
        room = width * 2 // 3 if recording.has_tokens else width - 2  # CUDA's names are long
        label, end = first_label_that_fits(room, *labels), len(cells) + width
        if own and cells and cells[-1] != BLANK:
            label = "▏" + label[1:]
        cells += [(letter, "wait bar") for letter in label]
        cells += map(_shade, running[len(cells) : end])
    return cells


def _shade(op: Op | None) -> tuple[str, Style]:
    if op is None:
        return IDLE
    style, is_odd_layer = op_style(op.info), (op.info.layer or 0) % 2
    return MARKS.get(style, "▒"), f"{style} alternate" if is_odd_layer else style


def _mark_launches(recording: Recording, waits: Cells, axis: Axis) -> None:
    for track in recording.tracks:
        i = bisect_left(track.enqueued, axis.begin)
        while i < len(track.enqueued) and track.enqueued[i] < axis.end:
            c = axis.column(track.enqueued[i])
            if waits[c] == BLANK:
                waits[c] = LAUNCH
            i = bisect_left(track.enqueued, axis.intervals[c][1], i + 1)  # the first in a later column
