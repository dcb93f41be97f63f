"""Each stream's queue: what is done, what is running, what waits, and the copy behind it all."""

import math
from bisect import bisect_left, bisect_right

from streamscope.analysis.intervals import at_most, launch_part
from streamscope.analysis.moment import Moment, QueueState
from streamscope.analysis.waits import Wait
from streamscope.common.units import duration, size
from streamscope.tracing.records import OpInfo, Place
from streamscope.tracing.track import NEVER, Op
from streamscope.visualizer.drawing.lines import Line, Style, fit, merged, meter, spread
from streamscope.visualizer.drawing.palette import op_style
from streamscope.visualizer.drawing.picture import Picture, Zone, boxed

_WIDTH_FOR_DETAILS = 64
_QUEUED_MARKS = {"product": "■", "attention": "◆", "collective": "↔", "small": "•", "copy": "↑", "wait": "‖"}
_LEGEND: Line = [
    (" ■", "product"),
    (" matrix ", "dim"),
    ("◆", "attention"),
    (" attention ", "dim"),
    ("•", "small"),
    (" other", "dim"),
]

Row = tuple[Line, Op | None]


def draw(moment: Moment, width: int, height: int) -> Picture:
    inside, room = width - 4, height - 3  # the last row is for what the host wants
    queues, large = _queues_shown(moment, room)
    rows: list[Row] = []
    is_named = len(moment.queues) > 1 or not moment.recording.passes
    for queue in queues:
        share = (room - len(queues) + len(large)) // len(large) if queue in large else 1
        rows += _section(moment, queue, inside, share, is_named=is_named)
    last = _copy_row(moment, inside) if moment.recording.passes else _awaited_row(moment, inside)
    rows += [([], None)] * (room - len(rows)) + [last]
    zones = [
        Zone(0, y, inside, 1, f"app.inspect({op.stream}, {op.number})")
        for y, (_, op) in enumerate(rows)
        if op
    ]
    title = f"{'Streams' if len(moment.queues) > 1 else 'Stream'}: {_depth(moment.depth)}"
    note: Line = _LEGEND if room >= 10 else []
    if n_hidden := len(moment.queues) - len(queues):
        note = [(f"{n_hidden} more not shown", "dim")]
    return boxed([line for line, _ in rows], width, height, title, note, zones=zones)


def _queues_shown(moment: Moment, room: int) -> tuple[list[QueueState], list[QueueState]]:
    """The queues that fit, and those of them that get more than a row: what the host waits for, and the
    busiest of the step. Going by the present depth would make the rows jump with every launch."""
    step, tracks = moment.step, moment.recording.tracks
    if any(queue.kind == "stage" for queue in moment.queues):  # they are equals, and work in turn
        ranked = sorted(moment.queues, key=lambda queue: not (queue.running and queue.running.info.kernel))
        shown = sorted(ranked[: max(1, room)])
        return shown, [queue for queue in shown if queue.kind == "stage"]
    awaited = [place.stream for place in moment.wait.awaited] if moment.wait else []
    n_ops = {each: len(tracks[each.stream].started_between(step.begin, step.end)) for each in moment.queues}
    ranked = sorted(n_ops, key=lambda queue: (awaited != [queue.stream], -n_ops[queue]))
    shown = ranked[: max(1, room if room < 6 else room * 2 // 3)]
    n_large = max(1, min(2, (room - len(shown)) // 3))
    large = [queue for queue in shown[:n_large] if queue is shown[0] or 4 * n_ops[queue] > n_ops[shown[0]]]
    return sorted(shown), large


def _awaited_row(moment: Moment, width: int) -> Row:
    if not (moment.wait and (op := Wait(moment.recording, moment.wait).last)):
        return [], None
    return spread(
        _name(moment, op), [("the host waits for this" if width > 56 else "awaited", "wait")], width
    ), op


def _depth(n_ops: int) -> str:
    return f"{n_ops:,} queued" if n_ops else "empty"


def _section(moment: Moment, queue: QueueState, width: int, height: int, *, is_named: bool) -> list[Row]:
    rows: list[Row] = []
    if is_named:
        doing: Line = _name(moment, queue.running) if queue.running and height == 1 else []
        count: Line = [(_depth(queue.depth), "dim")]
        rows.append((spread([(f"{queue.name} ", "brand bold"), *doing], count, width), queue.running))
    n_map_rows = min(5, (height - len(rows)) // 3)
    if n_map_rows >= (1 if is_named else 2):
        rows += [(line, None) for line in _map(moment, queue, width, n_map_rows)]
        if height >= 10:
            rows.append(([], None))
    return rows + _list(moment, queue, width, height - len(rows))


def _map(moment: Moment, queue: QueueState, width: int, height: int) -> list[Line]:
    """A cell for each of the step's operations, or for each few."""
    table, track, step = moment.recording.table, moment.recording.tracks[queue.stream], moment.step
    first, last = bisect_right(track.ends, step.begin), bisect_left(track.enqueued, step.end)
    per_cell = max(1, math.ceil((last - first) / max(1, width * height)))
    cells: list[tuple[str, Style]] = []
    for i in range(first, queue.tail, per_cell):
        if i + per_cell <= queue.head or queue.head == queue.tail:
            cells.append(("·", "faint"))
        elif i <= queue.head and queue.running:
            cells.append(("▶", "strong"))
        else:
            cells.append(_queued_cell([table[op] for op in track.ops[i : min(i + per_cell, queue.tail)]]))
    n_cells = min(last - first, width * height)
    return [merged(cells[start : start + width]) for start in range(0, n_cells, width)]


def _queued_cell(infos: list[OpInfo]) -> tuple[str, Style]:
    if any(info.kind == "download" for info in infos):
        return "↓", "copy bar bold"
    # A profile gives the bytes of copies alone, so there the family decides.
    style = op_style(max(infos, key=lambda info: (bool(info.full_name), info.bytes, info.family != "small")))
    return _QUEUED_MARKS[style], style


def _list(moment: Moment, queue: QueueState, width: int, height: int) -> list[Row]:
    """The head of the queue, and a count of what does not fit."""
    track, copy = moment.recording.tracks[queue.stream], moment.step.copy
    oldest = bisect_right(track.ends, moment.step.begin)
    tail = queue.tail
    if copy and copy.stream == queue.stream:
        at = copy.number - track.first
        if queue.head <= at < tail or at + 1 == tail:
            tail = at  # the copy has a row of its own, which also counts what is behind it
    first = max(oldest, min(queue.head - height // 3, tail - height))
    last = tail if tail - first <= height else first + max(min(1, height), height - 1)
    ops = moment.recording.ops(queue.stream, first, last)
    rows: list[Row] = [(_op_line(moment, op, width), op) for op in ops]
    if last < tail:
        rows.append(([(f"⋮ {tail - last:,} more", "dim")], None))
    return (rows + [([], None)] * height)[: max(0, height)]


def _copy_row(moment: Moment, width: int) -> Row:
    copy = moment.step.copy
    if moment.step.is_partial:
        return [], None
    if copy is None or moment.time < copy.enqueued:
        return [("↓ the copy is not queued yet", "dim")], None
    track = moment.recording.tracks[copy.stream]
    n_behind = bisect_right(track.enqueued, moment.time) - (copy.number - track.first) - 1
    if n_behind and moment.time < copy.start:
        behind = f"+{n_behind:,} behind it" if width > 44 else f"+{n_behind:,}"
        return spread(_name(moment, copy), [(behind, "dim")], width), copy
    return _op_line(moment, copy, width), copy


def _name(moment: Moment, op: Op) -> Line:
    title, recording = op.info.title, moment.recording
    awaited = recording.dependencies.get(Place(op.stream, op.number + 1))
    if awaited and awaited.stream < len(recording.tracks):
        other = recording.tracks[awaited.stream].name
        title = f"wait for {other}" if op.info.kind == "wait" else f"after {other}: {title}"
    is_download = op.info.kind == "download"
    if op == moment.faulty_op and moment.has_faulted:
        return [("✗ ", "error bold"), (title, "error bold")]
    if op.end <= moment.time:
        return [("✓ ", "copy" if is_download else "dim"), (title, "copy" if is_download else "dim")]
    if any(queue.running == op for queue in moment.queues):
        return [("▶ ", op_style(op.info)), (title, "copy bold" if is_download else "strong")]
    return [("↓ " if is_download else "· ", op_style(op.info)), (title, "copy" if is_download else "plain")]


def _op_line(moment: Moment, op: Op, width: int) -> Line:
    mark, (title, title_style) = left = _name(moment, op)
    is_done, so_far = op.end <= moment.time, min(moment.time, op.end) - op.start
    style = "dim" if is_done else op_style(op.info)
    right: Line = []
    if is_done:
        right = [(at_most(launch_part(moment.recording, op)) + duration(op.duration), "dim")]
    elif mark[0] == "▶ ":
        right = [("inferred", "dim")] if op.end == NEVER else [(duration(so_far), f"{style} bold")]
    if width >= _WIDTH_FOR_DETAILS and not (op.info.variant or op.n_tokens):
        detail = size(op.bytes) if op.bytes else op.info.operator
        if moment.recording.launch_time(op) is None:
            detail = "no launch in the file"
        left = [mark, (fit(title, min(50, width - 35)), title_style), (" " + fit(detail, 22), "dim")]
    elif width >= _WIDTH_FOR_DETAILS:
        title_width = min(34 if moment.step.switches.get("fuse") else 26, width - 38)
        kernel = op.info.kernel_name if op.info.n_kernels == 1 else ""
        left = [mark, (fit(title, title_width), title_style), (fit(kernel, 16), style)]
        left.append((f"{size(op.bytes) if op.bytes else '':>10}", "dim"))
        if (room := width - title_width - 50) >= 0 and so_far > 0:
            gb_s = op.bytes / max(1, op.duration)
            speed = f"{gb_s:,.{int(gb_s < 999.95)}f} GB/s" if is_done and op.bytes else ""
            filled, _ = meter(so_far / max(op.duration, moment.step.long_operation), room, op_style(op.info))
            left += [(f"{speed:>11} ", "dim"), filled]
    return spread(left, right, width)
