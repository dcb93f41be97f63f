"""Each stream's queue: what is done, what is running, what waits, and the copy behind it all."""

from bisect import bisect_left, bisect_right

from streamscope.tracing.moment import Moment, Queue
from streamscope.tracing.records import Place
from streamscope.tracing.track import NEVER, Op
from streamscope.tracing.units import duration, size
from streamscope.visualizer.ink import Ink, Line, fit, merged, meter, op_ink, spread
from streamscope.visualizer.picture import Picture, Zone, boxed

_WIDTH_FOR_DETAILS = 64
_QUEUED_MARKS = {"product": "■", "attention": "◆", "small": "•", "copy": "↑", "wait": "‖"}

Row = tuple[Line, Op | None]


def draw(moment: Moment, width: int, height: int) -> Picture:
    inside, room, queues = width - 4, height - 3, moment.queues  # the last row is the copy's
    if len(queues) > room:
        queues = sorted(
            sorted(queues, key=lambda q: not (q.running and q.running.info.kernel))[: max(1, room)]
        )
    n_large = max(1, sum(queue.name != "copy" for queue in queues))
    rows: list[Row] = []
    for queue in queues:
        share = 1 if queue.name == "copy" else (room - len(queues) + n_large) // n_large
        rows += _section(moment, queue, inside, share, is_named=len(moment.queues) > 1)
    rows += [([], None)] * (room - len(rows)) + [_copy_row(moment, inside)]
    zones = [
        Zone(0, y, inside, 1, f"app.inspect({op.stream}, {op.number})")
        for y, (_, op) in enumerate(rows)
        if op
    ]
    title = (
        f"Stream{'s' * (len(moment.queues) > 1)}: {f'{moment.depth:,} queued' if moment.depth else 'empty'}"
    )
    legend: Line = [
        (" ■", "product"),
        (" matrix ", "dim"),
        ("◆", "attention"),
        (" attention ", "dim"),
        ("•", "small"),
        (" small", "dim"),
    ]
    return boxed([line for line, _ in rows], width, height, title, legend if room >= 10 else "", zones=zones)


def _section(moment: Moment, queue: Queue, width: int, height: int, *, is_named: bool) -> list[Row]:
    rows: list[Row] = []
    if is_named:
        doing: Line = _name(moment, queue.running) if queue.running and height == 1 else []
        count: Line = [(f"{queue.depth:,} queued" if queue.depth else "empty", "dim")]
        rows.append((spread([(f"{queue.name} ", "brand bold"), *doing], count, width), queue.running))
    if (n_map_rows := min(5, (height - len(rows)) // 3)) >= 1 + (not is_named):
        rows += [(line, None) for line in _map(moment, queue, width, n_map_rows)] + [([], None)] * (
            height >= 10
        )
    return rows + _list(moment, queue, width, height - len(rows))


def _map(moment: Moment, queue: Queue, width: int, height: int) -> list[Line]:
    """A cell for each of the step's operations, or for each few."""
    table, track, step = moment.recording.table, moment.recording.tracks[queue.stream], moment.step
    first, last = bisect_right(track.ends, step.begin), bisect_left(track.enqueued, step.end)
    each = max(1, -((first - last) // max(1, width * height)))
    cells: list[tuple[str, Ink]] = []
    for i in range(first, queue.tail, each):
        if i + each <= queue.head or queue.head == queue.tail:
            cells.append(("·", "faint"))
        elif i <= queue.head and queue.running:
            cells.append(("▶", "strong"))
        elif any(table[op].kind == "download" for op in track.ops[i : min(i + each, queue.tail)]):
            cells.append(("↓", "copy bar bold"))
        else:
            ink = op_ink(
                max(
                    (table[op] for op in track.ops[i : min(i + each, queue.tail)]),
                    key=lambda info: info.bytes,
                )
            )
            cells.append((_QUEUED_MARKS[ink], ink))
    return [
        merged(cells[start : start + width]) for start in range(0, min(last - first, width * height), width)
    ]


def _list(moment: Moment, queue: Queue, width: int, height: int) -> list[Row]:
    """The head of the queue, and a count of what does not fit."""
    track, copy = moment.recording.tracks[queue.stream], moment.step.copy
    oldest = bisect_right(track.ends, moment.step.begin)
    tail = queue.tail
    if (
        copy
        and copy.stream == queue.stream
        and (at := copy.number - track.first) < tail
        and (queue.head <= at or at + 1 == tail)
    ):
        tail = at  # the copy has a row of its own, which also counts what is behind it
    first = max(oldest, min(queue.head - height // 3, tail - height))
    last = tail if tail - first <= height else first + max(min(1, height), height - 1)
    rows: list[Row] = [
        (op_row(moment, op, width), op) for op in moment.recording.ops(queue.stream, first, last)
    ]
    rows += [([(f"⋮ {tail - last:,} more", "dim")], None)] if last < tail else []
    return (rows + [([], None)] * height)[: max(0, height)]


def _copy_row(moment: Moment, width: int) -> Row:
    copy = moment.step.copy
    if copy is None or moment.time < copy.enqueued:
        return [("↓ the copy is not queued yet" * bool(moment.recording.passes), "dim")], None
    track = moment.recording.tracks[copy.stream]
    n_behind = bisect_right(track.enqueued, moment.time) - (copy.number - track.first) - 1
    if n_behind and moment.time < copy.start:
        return spread(
            _name(moment, copy), [(f"+{n_behind:,}{' behind it' * (width > 44)}", "dim")], width
        ), copy
    return op_row(moment, copy, width), copy


def _name(moment: Moment, op: Op) -> Line:
    title, recording = op.info.title, moment.recording
    if (awaited := recording.dependencies.get(Place(op.stream, op.number + 1))) and awaited.stream < len(
        recording.tracks
    ):
        title = f"wait for {recording.tracks[awaited.stream].name}"
    is_download = op.info.kind == "download"
    if op == moment.faulty_op and moment.has_faulted:
        return [("✗ ", "error bold"), (title, "error bold")]
    if op.end <= moment.time:
        return [("✓ ", "copy" if is_download else "dim"), (title, "copy" if is_download else "dim")]
    if any(queue.running == op for queue in moment.queues):
        return [("▶ ", op_ink(op.info)), (title, "copy bold" if is_download else "strong")]
    return [("↓ " if is_download else "· ", op_ink(op.info)), (title, "copy" if is_download else "plain")]


def op_row(moment: Moment, op: Op, width: int) -> Line:
    left, is_done = _name(moment, op), op.end <= moment.time
    ink, so_far = "dim" if is_done else op_ink(op.info), min(moment.time, op.end) - op.start
    right: Line = []
    if is_done:
        right = [(duration(op.duration), "dim")]
    elif left[0][0] == "▶ ":
        right = [("inferred", "dim")] if op.end == NEVER else [(duration(so_far), f"{ink} bold")]
    if width >= _WIDTH_FOR_DETAILS:
        n_bytes, kernel = size(op.bytes) if op.bytes else "", op.info.kernel.removesuffix("_kernel")
        name = fit(left[1][0], min(34 if moment.step.switches.get("fuse") else 26, width - 38))
        left = [left[0], (name, left[1][1]), (fit(kernel, 16), ink), (f"{n_bytes:>10}", "dim")]
        if (room := width - len(name) - 28 - 22) >= 0 and so_far > 0:
            speed = f"{op.bytes / max(1, op.duration):,.1f} GB/s" if is_done and op.bytes else ""
            scale = max(op.duration, moment.step.long_operation)
            left += [(f"{speed:>11} ", "dim"), *meter(so_far / scale, room, op_ink(op.info))[:1]]
    return spread(left, right, width)
