"""A timeline's rows for one thread of the host: its calls, and under them its waits and launches."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from streamscope.common.units import duration
from streamscope.tracing.host_thread import HostThread, Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import Op
from streamscope.visualizer.drawing.lines import Style, first_label_that_fits
from streamscope.visualizer.drawing.palette import op_style
from streamscope.visualizer.views.axis import Axis, Cells, Rows
from streamscope.visualizer.views.stream_lanes import EXACT_UP_TO, MARKS, NOT_IN_FILE, Column

PHASE_MARKS = {"enqueue": "»", "copy": "↓", "sample": "*"}  # where there is no room for a name
_BLANK, _LAUNCH, _IDLE, _SHORT_WAIT = (" ", "faint"), ("╷", "enqueue"), ("░", "faint"), ("│", "wait")
_COLUMNS_FOR_A_NAME = 7
# By the kind of call. Those of our own loop are few, and have the colour of their phase.
_OF_OUR_LOOP = {"enqueue": "enqueue", "sample": "sample", "work": "work", "other": "wait", "drain": "wait"}
_OF_A_PROGRAM = {"step": "dim", "annotation": "brand", "api": "work", "launch": "enqueue"}


def busiest_operations(of_streams: list[list[Column]], axis: Axis) -> list[Op | None]:
    """For each column, what the device mostly ran, on any stream."""
    busiest = [max(column, key=lambda each: each.busy) for column in zip(*of_streams, strict=True)]
    return [each.op if each.busy >= 0.5 else None for each in busiest] or [None] * axis.columns


def rows_of(
    recording: Recording, thread: HostThread, running: list[Op | None], axis: Axis, *, has_room: bool
) -> Rows:
    """Each wait is shaded by the kernels that it waited for."""
    name, calls = thread.name or "host", _named_calls(thread, axis)
    waits = _waits_and_launches(recording, thread, calls, running, axis)
    if has_room:
        return [(name, _bars(recording, thread, calls, axis)), ("", waits)]
    if all(cell == _BLANK for cell in waits):
        return [(name, _bars(recording, thread, calls, axis))]
    # In one row, waits and launches matter more than the names of a program's calls around them.
    ours = [
        call if call and call.kind in _OF_OUR_LOOP and wait in (_BLANK, _LAUNCH) else None
        for call, wait in zip(calls, waits, strict=True)
    ]
    bars = _bars(recording, thread, ours, axis)
    cells = zip(ours, bars, waits, strict=True)
    return [(name, [bar if call or wait == _BLANK else _half(wait) for call, bar, wait in cells])]


def _half(cell: tuple[str, Style]) -> tuple[str, Style]:
    """A wait is the upper half of a cell, and what ran the lower."""
    letter, style = cell
    if cell in (_LAUNCH, _SHORT_WAIT) or "bar" in style:
        return cell
    return (letter, "wait bar") if cell == NOT_IN_FILE else ("▄", f"{style.split()[0]} waited")


def _named_calls(thread: HostThread, axis: Axis) -> list[Span | None]:
    """For each column, the call of our loop; or else the innermost one that is wide enough for a name."""
    least = _COLUMNS_FOR_A_NAME * (axis.end - axis.begin) // axis.columns
    spans: list[Span | None] = []
    for begin, end in axis.intervals:
        span = thread.span_at((begin + end) // 2)
        while span and (span.parent or span.kind not in _OF_OUR_LOOP):
            if (
                span.end - span.begin >= least
                and span.kind not in ("library", *_OF_OUR_LOOP)
                and not span.awaited
            ):
                break
            span = span.parent
        spans.append(span)
    # While the tokens can be told apart, a phase that is shorter than a column still gets one.
    phases = during(thread.phases, axis.begin, axis.end)
    if (n_steps := sum(span.kind == "enqueue" for span in phases)) < axis.columns // 2:
        kinds = ("enqueue", "sample") if n_steps < axis.columns // 6 else ("enqueue",)
        for span in phases:
            c = axis.column(span.begin)
            if span.kind in kinds and span.begin >= axis.begin and span not in spans[max(0, c - 1) : c + 2]:
                spans[c] = span
    return spans


def _bars(recording: Recording, thread: HostThread, calls: list[Span | None], axis: Axis) -> Cells:
    cells: Cells = []
    for i, (call, columns) in enumerate(groupby(calls)):
        width = len(list(columns))
        if call is None:  # a dot stands for calls that are too short for a name
            for begin, end in axis.intervals[len(cells) : len(cells) + width]:
                has_calls = bisect_left(thread.times, begin) < bisect_left(thread.times, end)
                is_dot = not thread.phases and (has_calls or thread.span_at(begin))
                cells.append(("·", "dim") if is_dot else ("─", "faint"))
            continue
        labels = [f"▏{call.name}, {duration(call.end - call.begin)}"] if call.end <= recording.horizon else []
        labels.append(f"▏{call.name}")
        if call.kind in _OF_OUR_LOOP:
            labels += call.name, PHASE_MARKS.get(call.kind, "")
            style = f"{_OF_OUR_LOOP[call.kind]} bar bold"
        else:
            labels.append(f"▏{call.name[: width - 2]}…" if width >= _COLUMNS_FOR_A_NAME else "▏")
            style = f"{_OF_A_PROGRAM.get(call.kind, 'sample')} bar{' alternate' if i % 2 else ''}"
        cells += [(letter, style) for letter in first_label_that_fits(width, *labels).ljust(width)]
    return cells


def _waits_and_launches(
    recording: Recording, thread: HostThread, calls: list[Span | None], running: list[Op | None], axis: Axis
) -> Cells:
    """A wait that is much shorter than a column still gets a mark."""
    in_column = [during(thread.waits, *each) for each in axis.intervals]
    waits: list[Span | None] = []
    for (begin, end), call, own in zip(axis.intervals, calls, in_column, strict=True):
        if call and call.kind in PHASE_MARKS:  # it may have been given this column, though it is short
            own[:] = [wait for wait in own[:EXACT_UP_TO] if wait.stack[0] is call]
        is_brief = len(own) < EXACT_UP_TO and 3 * sum(map(_duration, own)) < end - begin
        waits.append(None if is_brief else max(own[:EXACT_UP_TO], key=_duration))
    cells = _shaded(recording, waits, running)
    for c, (begin, end) in enumerate(axis.intervals):
        if waits[c] is None and in_column[c]:
            cells[c] = _SHORT_WAIT
        elif waits[c] is None and _launches(recording, thread, begin, end):
            cells[c] = _LAUNCH
        elif cells[c] == _IDLE and recording.unexplained_in(middle := (begin + end) // 2, middle + 1):
            cells[c] = NOT_IN_FILE
    return cells


def _duration(span: Span) -> int:
    return span.end - span.begin


def _launches(recording: Recording, thread: HostThread, begin: int, end: int) -> bool:
    """Our own loop's launches have no calls, so their times are those of their operations."""
    if thread.launches or len(recording.threads) > 1:
        return thread.last_launch_before(end - 1) >= begin
    return any(bisect_left(t.enqueued, begin) < bisect_left(t.enqueued, end) for t in recording.tracks)


def _shaded(recording: Recording, waits: Sequence[Span | None], running: list[Op | None]) -> Cells:
    cells: Cells = []
    widths = Counter(waits)  # narrow waits of one name are drawn as one, and a wide one never is

    def bar_of(wait: Span | None) -> tuple[str, Span | None]:
        return (wait.name, wait if widths[wait] > _COLUMNS_FOR_A_NAME else None) if wait else ("", None)

    for (name, own), columns in groupby(waits, bar_of):
        width = len(list(columns))
        if not name:
            cells += [_BLANK] * width
            continue
        labels = [f" {name} "]
        if recording.info and name in recording.info.modelled:
            labels.insert(0, f" {name} (modelled) ")
        room = width * 2 // 3 if recording.passes else width - 2  # CUDA's names are long
        label, end = first_label_that_fits(room, *labels), len(cells) + width
        if own and cells and cells[-1] != _BLANK:
            label = "▏" + label[1:]
        cells += [(letter, "wait bar") for letter in label]
        cells += map(_shade, running[len(cells) : end])
    return cells


def _shade(op: Op | None) -> tuple[str, Style]:
    if op is None:
        return _IDLE
    style, is_odd_layer = op_style(op.info), (op.info.layer or 0) % 2
    return MARKS.get(style, "▒"), f"{style} alternate" if is_odd_layer else style
