"""The calls that a program's host is in, outermost first."""

from streamscope.analysis.callers import short_path
from streamscope.analysis.moment import Moment
from streamscope.common.units import duration
from streamscope.tracing.host_thread import Span
from streamscope.visualizer.drawing.lines import Line, Style, first_that_fits, spread
from streamscope.visualizer.drawing.picture import Picture, boxed

_STYLES = {
    "step": "brand",
    "annotation": "brand",
    "function": "strong",
    "library": "dim",
    "operator": "plain",
    "launch": "enqueue bold",
}


def draw(moment: Moment, width: int, height: int) -> Picture:
    lines = stack_lines(moment.calls, width - 4, height - 2, moment.time)
    return boxed(
        lines or [[("no call is recorded here", "dim")]], width, height, "Call stack", moment.thread.name
    )


def style_of(span: Span) -> Style:
    return "wait bold" if span.awaited else _STYLES.get(span.kind, "plain")


def stack_lines(stack: list[Span], width: int, height: int, time: int | None = None) -> list[Line]:
    """With a time, each call says how long it has lasted by then."""
    shown = _most_telling(stack, height)
    lines = []
    for span in shown:
        name: Line = [("▶ " if span is stack[-1] else "  ", style_of(span)), (span.name, style_of(span))]
        timer: Line = (
            [] if time is None else [(duration(time - span.begin), "wait" if span.awaited else "dim")]
        )
        sources = [[*name, (f"  {each}", "dim")] for each in (span.source, short_path(span.source))]
        lines.append(spread(first_that_fits(width - 9 if timer else width, *sources), timer, width))
        if span.library and len(lines) < height:
            lines.append([(f"    through {span.library}", "dim")])
    return lines


def _most_telling(stack: list[Span], height: int) -> list[Span]:
    """Libraries' frames give way first, then the operators inside an operator, then the outermost calls."""

    def importance(i: int) -> tuple[int, int]:
        span, parent = stack[i], stack[i].parent
        is_inner_operator = span.kind == "operator" and parent is not None and parent.kind == "operator"
        return 3 if span is stack[-1] else 0 if span.kind == "library" else 1 if is_inner_operator else 2, i

    return [stack[i] for i in sorted(sorted(range(len(stack)), key=importance)[-max(1, height) :])]
