"""A timeline's rows for a program with no tokens: a lane for each host thread and each stream."""

import math
from bisect import bisect_left
from itertools import groupby
from operator import attrgetter

from streamscope.analysis.moment import streams_between
from streamscope.common.units import duration
from streamscope.tracing.host_thread import HostThread, Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Op
from streamscope.visualizer.drawing.lines import first_label_that_fits
from streamscope.visualizer.views import host_lanes, stream_lanes
from streamscope.visualizer.views.axis import Axis, Cells, Rows

_COLUMNS_FOR_A_NAME = 7
_BAR_STYLES = {"step": "dim", "annotation": "brand", "api": "work", "launch": "enqueue"}

Lane = HostThread | int  # a thread, or a stream by its number


def all_lanes(recording: Recording) -> list[Lane]:
    return [*(thread for thread in recording.threads if thread.times), *range(len(recording.tracks))]


def page_of_lanes(recording: Recording, page: int, n_rows: int) -> list[Lane]:
    return all_lanes(recording)[(page - 1) * n_rows : page * n_rows]


def n_pages(recording: Recording, n_rows: int) -> int:
    return math.ceil(len(all_lanes(recording)) / max(1, n_rows))


def main_lanes(recording: Recording, axis: Axis, n_rows: int) -> list[Lane]:
    """If not all fit: the main thread, the busiest stream, the one that it waits for, and so on."""
    if len(every := all_lanes(recording)) <= n_rows:
        return every

    def busy(stream: int) -> int:
        return recording.tracks[stream].busy_until(axis.end) - recording.tracks[stream].busy_until(axis.begin)

    streams = sorted(streams_between(recording, axis.begin, axis.end), key=busy, reverse=True)
    main, *others = recording.launching_threads
    longest = max(during(main.waits, axis.begin, axis.end), key=_duration, default=None)
    if longest and len(longest.awaited) == 1 and (awaited := longest.awaited[0].stream) in streams[1:]:
        streams.insert(1, streams.pop(streams.index(awaited)))
    ranked = [lane for lane in (main, *streams[:2], *others[:1], *streams[2:], *others[1:]) if lane in every]
    return [lane for lane in every if lane in ranked[:n_rows]]


def rows_of(recording: Recording, lanes: list[Lane], axis: Axis, n_spare_rows: int) -> Rows:
    """A thread that launches gets a second row, for its waits and launches, if there is one to spare."""
    columns = {
        lane: stream_lanes.columns_of(recording, [lane], axis) for lane in lanes if isinstance(lane, int)
    }
    running = host_lanes.busiest_operations(list(columns.values()), axis)
    rows: Rows = []
    for lane in lanes:
        if isinstance(lane, int):
            cells = stream_lanes.stream_lane(recording, [lane], columns[lane], axis)
            stream_lanes.mark_standstills(recording, lane, cells, axis)
            rows.append((recording.tracks[lane].title, cells))
            continue
        calls, waits = _calls(lane, axis), _waits_and_launches(recording, lane, running, axis)
        if n_spare_rows > 0 and (lane.launches or lane.waits):
            rows += [(lane.name, calls), ("", waits)]
            n_spare_rows -= 1
        else:
            rows.append((lane.name, _as_one(lane, calls, waits, axis)))
    return rows


def _calls(thread: HostThread, axis: Axis) -> Cells:
    """In each column, the innermost call that is wide enough for a name. A dot stands for any others."""
    least = _COLUMNS_FOR_A_NAME * (axis.end - axis.begin) // axis.columns
    spans: list[Span | None] = []
    for begin, end in axis.intervals:
        span = thread.span_at((begin + end) // 2)
        while span and (span.end - span.begin < least or span.kind == "library" or span.awaited):
            span = span.parent
        spans.append(span)
    cells: Cells = []
    for i, (span, columns) in enumerate(groupby(spans)):
        width = len(list(columns))
        if span is None:
            for begin, end in axis.intervals[len(cells) : len(cells) + width]:
                has_calls = bisect_left(thread.times, begin) < bisect_left(thread.times, end)
                cells.append(("·", "dim") if has_calls or thread.span_at(begin) else ("─", "faint"))
            continue
        labels = [f"▏{span.name}, {duration(span.end - span.begin)}"] * (span.end != NEVER) + [
            f"▏{span.name}"
        ]
        if width >= _COLUMNS_FOR_A_NAME:
            labels.append(f"▏{span.name[: width - 2]}…")
        style = f"{_BAR_STYLES.get(span.kind, 'sample')} bar{' alternate' * (i % 2)}"
        cells += [(letter, style) for letter in first_label_that_fits(width, *labels, "▏").ljust(width)]
    return cells


def _waits_and_launches(
    recording: Recording, thread: HostThread, running: list[Op | None], axis: Axis
) -> Cells:
    """A wait that is shorter than a column still gets one."""
    waits = [max(during(thread.waits, *each)[:8], key=_duration, default=None) for each in axis.intervals]
    cells = host_lanes.shaded_waits(recording, waits, running)
    for c, (begin, end) in enumerate(axis.intervals):
        if waits[c] is None:
            first, last = (
                bisect_left(thread.launches, time, key=attrgetter("begin")) for time in (begin, end)
            )
            cells[c] = host_lanes.LAUNCH if first < last else cells[c]
        elif cells[c] == host_lanes.IDLE and recording.unexplained_in(
            middle := (begin + end) // 2, middle + 1
        ):
            cells[c] = stream_lanes.NOT_IN_FILE
        elif 2 * _duration(waits[c]) < end - begin:
            cells[c] = ("│", "wait")
    return cells


def _duration(span: Span | None) -> int:
    return span.end - span.begin if span else 0


def _as_one(thread: HostThread, calls: Cells, waits: Cells, axis: Axis) -> Cells:
    """Waits and launches matter more here than the names of the calls around them."""
    if not (during(thread.waits, axis.begin, axis.end) or during(thread.launches, axis.begin, axis.end)):
        return calls
    cells = []
    for (_, call_style), (letter, style) in zip(calls, waits, strict=True):
        if (letter, style) == host_lanes.BLANK:
            cells.append(("─", "faint" if call_style == "faint" else "dim"))
        elif (letter, style) == host_lanes.LAUNCH or "bar" in style or letter == "│":
            cells.append((letter, style))
        else:
            cells.append((letter, "wait bar") if letter == "?" else ("▄", f"{style.split()[0]} waited"))
    return cells
