"""The host: the real source of its loop with the line that it is on, and its buffer."""

from streamscope.analysis.moment import BufferState, Moment
from streamscope.analysis.phases import phase_of
from streamscope.common.units import duration, size
from streamscope.tracing.host_thread import Span
from streamscope.visualizer.drawing.lines import Line, first_that_fits, spread
from streamscope.visualizer.drawing.picture import Picture, boxed
from streamscope.visualizer.scene import Scene

_ROOMY = 58


def draw_source(scene: Scene, moment: Moment, width: int, height: int, *, with_buffer: bool) -> Picture:
    loop, inside, rows = scene.recording.loops.latest(moment.time), width - 4, height - 2
    source = loop.lines if loop else []
    begun = [span for span in moment.step.spans if span.begin <= moment.time]
    outermost = [span for span in begun if span.parent is None and span.kind != "drain"]
    if source and loop:
        # A call on no line was made while the loop stood at its last one, the `yield`.
        last = len(source) - 1 if scene.recording.is_server else None
        calls = {span.line or last: span for span in outermost if span.begin >= loop.time}
    else:  # the loop had no file, so only its calls are known
        source, calls = ["", *(f"{span.name}()" for span in outermost)], dict(enumerate(outermost, 1))
    lines: list[Line] = []
    focus = 0
    has_signature = len(source) + 1 <= rows  # it goes first when room is short
    for number, code in enumerate(_compacted(source, inside, has_signature=has_signature)):
        if number == 0 and not has_signature:
            continue
        if code.lstrip().startswith("#") and len(source) + 1 > rows:
            continue
        if not (call := calls.get(number)):
            lines.append([("  " + code, "dim")])
            continue
        if call is max(calls.values(), key=lambda span: span.begin):
            focus = len(lines)
        lines.append(_call(moment, call, code, inside))
        if waits := [
            span for span in begun if span.awaited and span.stack[0] is call and not _is_bare(span, moment)
        ]:
            lines.append(_waits(moment, waits, code, inside))
    first = max(0, min(focus - rows // 2, len(lines) - rows))
    footer = _buffer(moment, width - 6, [("buffer ", "dim")]) if with_buffer else None
    return boxed(lines[first:], width, height, "Host", footer=footer)


def _is_bare(wait: Span, moment: Moment) -> bool:
    """A server's line that waits does nothing else, so it needs no second row."""
    return moment.recording.is_server and not wait.parent


def _compacted(source: list[str], width: int, *, has_signature: bool) -> list[str]:
    """With less indentation, and no parameters unless they fit."""
    lines = []
    for code in source:
        indent = len(code) - len(code.lstrip())
        if width >= _ROOMY:
            indent //= 2
        else:
            indent = indent // 4 if has_signature else max(0, indent // 4 - 1)
        lines.append(" " * indent + code.lstrip())
    if lines and len(lines[0]) + 2 > width and "(" in lines[0] and lines[0].endswith(":"):
        lines[0] = lines[0].partition("(")[0] + "(...):"
    return lines


def _elapsed(moment: Moment, span: Span) -> int:
    return min(span.end, moment.time) - span.begin


def _call(moment: Moment, call: Span, code: str, width: int) -> Line:
    time = duration(_elapsed(moment, call))
    if call not in moment.calls:
        timer = first_that_fits(width - len(code) - 3, [(f"returned after {time}", "dim")], [(time, "dim")])
        return spread([("✓ ", "dim"), (code, "plain")], timer, width)
    phase = phase_of(moment.calls[-1])
    style = f"{'plain' if phase == 'other' else phase} bold raised"
    return spread([("▶ ", style), (code, "strong raised")], [(time, style)], width, "plain raised")


def _waits(moment: Moment, waits: list[Span], code: str, width: int) -> Line:
    last, indent = waits[-1], " " * (len(code) - len(code.lstrip()) + 3)
    style, verb = ("wait", "waiting") if last in moment.calls else ("dim", "waited")
    name = last.name if len(waits) == 1 else f"{last.name} ×{len(waits)}"
    if moment.recording.info and last.name in moment.recording.info.modelled:
        name += ", modelled"
    time = duration(sum(_elapsed(moment, wait) for wait in waits))
    left = f"{indent}└ {name}"
    timer = first_that_fits(width - len(left) - 1, [(f"{verb} {time}", style)], [(time, style)])
    return spread([(left, style)], timer, width)


def _buffer(moment: Moment, width: int, prefix: Line) -> Line:
    state, number = moment.buffer
    what = moment.step.copy.info.name if moment.step.copy else "logits"
    whose = f"{moment.recording.step_word} {number}" + ("" if moment.step.samples_on_device else f"'s {what}")
    mark, style, text = {
        BufferState.EMPTY: ("○", "dim bold", "nothing has arrived"),
        BufferState.STALE: ("○", "wait bold", f"still holds {whose}"),
        BufferState.IN_FLIGHT: ("◐", "copy bold", f"receiving {whose}"),
        BufferState.READY: ("●", "good bold", f"holds {whose}"),
    }[state]
    label: Line = [*prefix, (f"{mark} {state.value.upper()}", style)]
    short = whose if number else text
    return first_that_fits(
        width,
        [*label, (f"  {text}", "plain")],
        [*label, (f" {short}", "plain")],
        [*label, (f" {moment.recording.step_word} {number}", "plain")],
    )


def draw_buffer(moment: Moment, width: int, height: int) -> Picture:
    copy = moment.step.copy
    memory = "pageable" if moment.step.switches.get("copy") == "pageable" else "pinned"
    note = f"{size(copy.bytes)}, {memory}" if copy else ""
    return boxed([_buffer(moment, width - 4, [])], width, height, "Host buffer", note)
