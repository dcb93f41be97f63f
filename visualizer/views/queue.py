"""The stream's queue: what is done, what is running, what waits, and the copy behind it all."""

from streamscope.tracing.moment import Moment, OpState
from streamscope.tracing.recording import NEVER, Op
from streamscope.tracing.units import duration, size
from streamscope.visualizer.ink import Ink, Line, Picture, bar, fit, merged, op_ink, op_name, spread
from streamscope.visualizer.playback import Playback

_MARKS = {OpState.DONE: "✓", OpState.RUNNING: "▶", OpState.QUEUED: "·"}
_MAP_MARKS = {OpState.DONE: "·", OpState.RUNNING: "▶", OpState.QUEUED: "■"}
_WIDTH_FOR_DETAILS = 66


def draw(playback: Playback, width: int, height: int) -> Picture:
    if not (moment := playback.moment):
        return Picture(title="Stream")
    sent = [each for each in moment.ops if each[1] is not OpState.UNSENT]
    done, queued = moment.count(OpState.DONE), moment.count(OpState.QUEUED)
    overview = _map(sent, len(moment.ops), width)
    if len(overview) > height // 2:
        overview = []
    return Picture(
        overview + _list(moment, sent, width, height - len(overview)),
        f"Stream: {queued} queued" if queued or moment.running else "Stream: empty",
        f"{done} done, {moment.count(OpState.RUNNING)} running",
    )


def _map(sent: list[tuple[Op, OpState]], n_ops: int, width: int) -> list[Line]:
    """One cell for each operation of the token."""
    cells: list[tuple[str, Ink]] = []
    for op, state in sent:
        if state is OpState.DONE:
            cells.append((_MAP_MARKS[state], "faint"))
        elif op.info.kind == "download":
            cells.append(("↓", "copy-bar"))
        else:
            cells.append((_MAP_MARKS[state], "strong" if state is OpState.RUNNING else op_ink(op.info)))
    return [*(merged(cells[start : start + width]) for start in range(0, n_ops, width)), []]


def _list(moment: Moment, sent: list[tuple[Op, OpState]], width: int, height: int) -> list[Line]:
    """The head of the queue, then a count of what does not fit, then always its last operation."""
    head = next((i for i, (_, state) in enumerate(sent) if state is not OpState.DONE), len(sent))
    first = max(0, min(head - max(1, height // 4), len(sent) - height))
    shown = sent[first:]
    if len(shown) <= height:
        return [_row(moment, *each, width) for each in shown]
    lines = [_row(moment, *each, width) for each in shown[: max(0, height - 2)]]
    gap: Line = [(f"⋮ {len(shown) - len(lines) - 1} more", "dim")]
    return [*lines, gap, _row(moment, *shown[-1], width)][-height:]


def _row(moment: Moment, op: Op, state: OpState, width: int) -> Line:
    ink, is_copy = op_ink(op.info), op.info.kind == "download"
    name_ink: Ink = "copy" if is_copy else "strong" if state is OpState.RUNNING else "plain"
    if state is OpState.DONE and not is_copy:
        ink = name_ink = "dim"
    mark = "↓" if is_copy and state is OpState.QUEUED else _MARKS[state]
    left: Line = [(f"{mark} ", ink), (op_name(op.info), name_ink)]

    right: Line
    if state is OpState.DONE:
        right = [(duration(op.duration), "dim")]
    elif state is OpState.QUEUED:
        right = [(size(op.bytes), "copy")] if is_copy else []
    elif op.end == NEVER:
        right = [("inferred", "dim")]
    else:
        right = [(bar((moment.time - op.start) / max(1, op.duration), 7), ink)]

    if width >= _WIDTH_FOR_DETAILS:
        kernel = op.info.kernel.removesuffix("_kernel")
        left = [
            left[0],
            (fit(left[1][0], 26), name_ink),
            (fit(kernel, 16), ink),
            (f"{size(op.bytes):>10}", "dim"),
        ]
        if state is OpState.QUEUED:
            right = []
        elif state is OpState.DONE and width >= _WIDTH_FOR_DETAILS + 12:
            right = [(f"{op.bytes / max(1, op.duration):.1f} GB/s {duration(op.duration):>9}", "dim")]
    return spread(left, right, width)
