"""The host: the real source of its loop with the line that it is on, its buffer, and where its time goes."""

from streamscope.tracing.breakdown import phase_of
from streamscope.tracing.moment import BufferState, Moment
from streamscope.tracing.recording import Span
from streamscope.tracing.units import duration, size
from streamscope.visualizer.ink import Line, crop, first_that_fits, spread
from streamscope.visualizer.picture import Picture, boxed
from streamscope.visualizer.scene import Scene

_ROOMY = 58


def draw_source(scene: Scene, moment: Moment, width: int, height: int, *, with_buffer: bool) -> Picture:
    loop, inside, rows = scene.recording.loops.latest(moment.time), width - 4, height - 2
    source = loop.lines if loop else []
    begun = [span for span in moment.step.spans if span.begin <= moment.time]
    calls = {span.line: span for span in begun if span.parent is None}
    lines: list[Line] = []
    focus, is_cut = 0, len(source) + 1 > rows  # the signature goes first when room is short
    for number, code in enumerate(source):
        if number == 0 and is_cut:
            continue
        indent = len(code) - len(code.lstrip())
        code = " " * (indent // 2 if inside >= _ROOMY else max(0, indent // 4 - is_cut)) + code.lstrip()
        if number == 0 and len(code) + 2 > inside:
            code = code.partition("(")[0] + "(...):"
        if not (call := calls.get(number)):
            lines.append([("  " + code, "dim")])
            continue
        focus = len(lines) if call is max(calls.values(), key=lambda span: span.begin) else focus
        waits = [span for span in begun if span.awaited and span.stack[0] is call]
        lines += [
            _call(moment, call, code, inside),
            *([_waits(moment, waits, code, inside)] if waits else []),
        ]
    first = max(0, min(focus - rows // 2, len(lines) - rows))
    return boxed(
        lines[first:],
        width,
        height,
        "Host",
        footer=_buffer(moment, width - 6, named=True) if with_buffer else None,
    )


def _elapsed(moment: Moment, span: Span) -> int:
    return min(span.end, moment.time) - span.begin


def _call(moment: Moment, call: Span, code: str, width: int) -> Line:
    time = duration(_elapsed(moment, call))
    if call not in moment.calls:
        timer = first_that_fits(width - len(code) - 3, [(f"returned after {time}", "dim")], [(time, "dim")])
        return spread([("✓ ", "dim"), (code, "plain")], timer, width)
    phase = phase_of(moment.calls[-1])
    ink = f"{'plain' if phase == 'other' else phase} bold raised"
    return spread([("▶ ", ink), (code, "strong raised")], [(time, ink)], width, "plain raised")


def _waits(moment: Moment, waits: list[Span], code: str, width: int) -> Line:
    last, indent = waits[-1], " " * (len(code) - len(code.lstrip()) + 3)
    ink, verb = ("wait", "waiting") if last in moment.calls else ("dim", "waited")
    is_modelled = moment.recording.info and last.name in moment.recording.info.modelled
    name = last.name + f" ×{len(waits)}" * (len(waits) > 1) + ", modelled" * bool(is_modelled)
    time = duration(sum(_elapsed(moment, wait) for wait in waits))
    left: Line = [(f"{indent}└ {name}", ink)]
    return spread(
        left, first_that_fits(width - len(left[0][0]) - 1, [(f"{verb} {time}", ink)], [(time, ink)]), width
    )


def _buffer(moment: Moment, width: int, *, named: bool) -> Line:
    state, number = moment.buffer
    what = moment.step.copy.info.name if moment.step.copy else "logits"
    whose = f"token {number}" + ("" if what == "token" else f"'s {what}")
    mark, ink, text = {
        BufferState.EMPTY: ("○", "dim bold", "nothing has arrived"),
        BufferState.STALE: ("○", "wait bold", f"still holds {whose}"),
        BufferState.IN_FLIGHT: ("◐", "copy bold", f"receiving {whose}"),
        BufferState.READY: ("●", "good bold", f"holds {whose}"),
    }[state]
    label: Line = [*[("buffer ", "dim")] * named, (f"{mark} {state.value.upper()}", ink)]
    short = whose if number else text
    return first_that_fits(
        width,
        [*label, (f"  {text}", "plain")],
        [*label, (f" {short}", "plain")],
        [*label, (f" token {number}", "plain")],
    )


def draw_buffer(moment: Moment, width: int, height: int) -> Picture:
    copy, memory = (
        moment.step.copy,
        "pageable" if moment.step.switches.get("copy") == "pageable" else "pinned",
    )
    lines = [
        crop(_buffer(moment, width - 4, named=False), width - 4),
        [(f"The host wants token {moment.step.number + 1}.", "dim")],
    ]
    return boxed(lines, width, height, "Host buffer", f"{size(copy.bytes)}, {memory}" if copy else "")
