"""The host: the real source of its loop with the line that it is on, and where its time is going."""

from streamscope.tracing.moment import Moment
from streamscope.tracing.recording import Span
from streamscope.tracing.steps import WAITS
from streamscope.tracing.units import duration
from streamscope.visualizer.ink import Ink, Line, Picture, bar, fit, spread
from streamscope.visualizer.playback import Playback

_INKS: dict[str, Ink] = {"decode": "enqueue", "sample": "sample"}
_PARTS: list[tuple[str, Ink]] = [
    ("enqueue", "enqueue"),
    ("wait for kernels", "wait"),
    ("wait for the copy", "copy"),
    ("sample", "sample"),
    ("other", "dim"),
]


def draw_source(playback: Playback, width: int, height: int) -> Picture:
    moment, info = playback.moment, playback.recording.info
    if not (moment and info):
        return Picture(title="Host")
    begun = [span for span in moment.step.spans if span.begin <= moment.time]
    lines: list[Line] = []
    focus = 0
    for number, code in enumerate(info.host_source):
        if number == 0 and (len(info.host_source) + 1 > height or len(code) + 2 > width):
            continue  # the signature goes first when room is short
        on_line = [span for span in begun if span.line == number]
        call = next((span for span in on_line if span.depth == 0), None)
        is_current = call in moment.calls
        focus = len(lines) if call else focus
        code = _reindented(code, compact=width < 72)
        marker: Line = [("▶ " if is_current else "  ", _INKS.get(call.name, "wait") if call else "plain")]
        timer = _timer(moment, call, _INKS.get(call.name, "wait"), width >= 58) if call else []
        lines.append(
            spread([*marker, (code, "current" if is_current else "plain" if call else "dim")], timer, width)
        )
        if wait := next((span for span in reversed(on_line) if span.name in WAITS), None):
            indent = " " * (len(code) - len(code.lstrip()) + 4)
            ink: Ink = "wait" if wait in moment.calls else "dim"
            verb = "waiting" if wait in moment.calls else "waited"
            lines.append(
                spread(
                    [(f"{indent}└ {wait.name}()", ink)], [(f"{verb} {_elapsed(moment, wait)}", ink)], width
                )
            )
    first = max(0, min(focus - height // 2, len(lines) - height))
    return Picture(lines[first : first + height], "Host")


def _reindented(code: str, *, compact: bool) -> str:
    indent = len(code) - len(code.lstrip())
    return " " * max(0, indent // 4 - 1) + code.lstrip() if compact else code


def _elapsed(moment: Moment, span: Span) -> str:
    return duration(min(span.end, moment.time) - span.begin)


def _timer(moment: Moment, call: Span, ink: Ink, has_room: bool) -> Line:
    if call in moment.calls:
        return [(_elapsed(moment, call), ink)]
    return [(("returned after " if has_room else "✓ ") + _elapsed(moment, call), "dim")]


def draw_time(playback: Playback, width: int, height: int) -> Picture:
    title = "Where the host's time goes"
    if not (moment := playback.moment):
        return Picture(title=title)
    whole = max(1, min(moment.step.end, playback.recording.horizon) - moment.step.begin)
    lines: list[Line] = [
        [
            (fit(name, 18), "plain" if part else "dim"),
            (bar(part / whole, width - 27), ink),
            (f"{duration(part) if part else '':>9}", ink),
        ]
        for (name, ink), part in zip(_PARTS, moment.step.host_time(moment.time), strict=True)
    ]
    return Picture(lines, title, "this token, so far")
