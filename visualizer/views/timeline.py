"""One token on a time axis: the host, the stream and the depth of the queue, drawn up to the playhead."""

from collections import Counter
from dataclasses import dataclass

from streamscope.tracing.moment import Moment
from streamscope.tracing.recording import NEVER
from streamscope.tracing.steps import WAITS
from streamscope.tracing.units import duration
from streamscope.visualizer.ink import Ink, Line, Picture, merged, op_ink, spread
from streamscope.visualizer.playback import Playback

Cells = list[tuple[str, Ink]]

_LABEL_WIDTH = 7
_LEVELS = " ▁▂▃▄▅▆▇█"
_HOST_BARS: dict[str, tuple[Ink, list[str]]] = {
    "decode": ("enqueue-bar", ["decode: enqueue", "decode", "dec"]),
    "sample": ("sample-bar", ["sample"]),
    **{name: ("wait-bar", [f"{name}: waiting", name, "wait"]) for name in WAITS},
}
_LEGEND: Line = [
    ("█", "product"), (" matrix product  ", "dim"),
    ("▓", "attention"), (" attention  ", "dim"),
    ("▒", "small"), (" other kernel  ", "dim"),
    ("↓", "copy-bar"), (" copy", "dim"),
]  # fmt: skip
_GLYPHS = {ink: glyph for glyph, ink in _LEGEND[::2]}


@dataclass(frozen=True)
class _Axis:
    begin: int
    end: int
    columns: int

    def column(self, time: int) -> int:
        return max(0, min(self.columns - 1, (time - self.begin) * self.columns // (self.end - self.begin)))

    def time(self, column: int) -> int:
        return self.begin + column * (self.end - self.begin) // self.columns


def draw(playback: Playback, width: int, height: int) -> Picture:
    moment = playback.moment
    if not moment or width <= _LABEL_WIDTH:
        return Picture(title="Timeline")
    step = moment.step
    axis = _Axis(
        step.begin, max(step.begin + 1, min(step.end, playback.recording.horizon)), width - _LABEL_WIDTH
    )
    is_tall = height >= 6
    rows = [
        ("host", _host(moment, axis)),
        ("stream", _stream(moment, axis)),
        *zip(
            ["queue"] + [""] * height,
            _depth(moment, axis, max(1, height - (4 if is_tall else 2))),
            strict=False,
        ),
    ]
    ahead = axis.column(moment.time) + 1
    lines: list[Line] = []
    for label, cells in rows:
        future: Cells = [("▏", "strong")] if ahead < axis.columns else []
        lines.append([(label.ljust(_LABEL_WIDTH), "dim"), *merged(cells[:ahead] + future)])
    if is_tall:
        lines += [_ticks(axis), spread([], _LEGEND, width)]

    subject = f"token {step.number + 1}" + ("" if step.number else ", from the prompt")
    length = duration(axis.end - axis.begin) + (" so far" if step.end == NEVER else "")
    notes = [
        playback.recording.info.timing if playback.recording.info else "",
        "engine held until the playhead nears" if playback.recording.is_held else "",
        f"{duration(moment.time - step.begin)} of {length}",
    ]
    return Picture(lines, f"Timeline: {subject}", " · ".join(filter(None, notes)))


def _host(moment: Moment, axis: _Axis) -> Cells:
    cells: Cells = [("─", "faint")] * axis.columns
    # The longest first, so that a call shorter than a column still gets one.
    for span in sorted(moment.step.spans, key=lambda span: span.begin - span.end):
        if span.name in _HOST_BARS and span.begin <= moment.time:
            ink, labels = _HOST_BARS[span.name]
            first = axis.column(span.begin)
            size = max(1, axis.column(span.end) - first + (span.end >= axis.end))
            label = next((f" {text}" for text in labels if len(text) < size), span.name[0])
            cells[first : first + size] = [(letter, ink) for letter in label.ljust(size)]
    return cells


def _stream(moment: Moment, axis: _Axis) -> Cells:
    """Each column shows what ran longest in it. The copy always gets one, however short it was."""
    busy: list[Counter[Ink]] = [Counter() for _ in range(axis.columns)]
    for op in moment.step.ops:
        if op.start <= moment.time and op.info.kind == "kernel":
            for column in range(axis.column(op.start), axis.column(op.end) + 1):
                overlap = min(op.end, axis.time(column + 1)) - max(op.start, axis.time(column))
                busy[column][op_ink(op.info)] += overlap
    cells: Cells = []
    for column, times in enumerate(busy):
        is_idle = times.total() < (axis.time(column + 1) - axis.time(column)) / 2 or not times
        ink: Ink = "faint" if is_idle else times.most_common(1)[0][0]
        cells.append((_GLYPHS.get(ink, "─"), ink))
    if (copy := moment.step.copy) and copy.start <= moment.time:
        for column in range(axis.column(copy.start), axis.column(copy.end) + 1):
            cells[column] = ("↓", "copy-bar")
    return cells


def _depth(moment: Moment, axis: _Axis, height: int) -> list[Cells]:
    top = max(1, len(moment.step.ops))
    depths = [moment.recording.depth_at(min(axis.time(c + 1), moment.time)) for c in range(axis.columns)]
    eighths = [max(1, round(depth / top * height * 8)) if depth else 0 for depth in depths]
    return [
        [(_LEVELS[max(0, min(8, level - 8 * row))], "faint") for level in eighths]
        for row in reversed(range(height))
    ]


def _ticks(axis: _Axis) -> Line:
    span = axis.end - axis.begin
    steps = (digit * 10**power for power in range(19) for digit in (1, 2, 5))
    interval = next(step for step in steps if step * axis.columns >= 14 * span)
    text = ""
    for time in range(0, span, interval):
        column, label = (
            axis.column(axis.begin + time),
            f"╵{duration(time).replace('.0 ', ' ') if time else 0}",
        )
        if column + len(label) <= axis.columns:
            text = text.ljust(column) + label
    return [(" " * _LABEL_WIDTH + text, "dim")]
