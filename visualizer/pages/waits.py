"""The list of waits, and one of them in full: why it blocked, who called it, and what ran meanwhile."""

from streamscope.analysis.gains import shorter_by
from streamscope.analysis.moment import Moment
from streamscope.analysis.waits import Wait
from streamscope.common.units import duration
from streamscope.tracing.host_thread import Span
from streamscope.visualizer.drawing.lines import Line, Style, fit, meter
from streamscope.visualizer.drawing.palette import kernel_styles
from streamscope.visualizer.drawing.picture import Picture, beside, boxed, stacked
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import HIDDEN, PENDING, Scene
from streamscope.visualizer.views import call_stack, findings, script, wait_list

_SHORTEST_LIST, _SHORTEST_PAGE = 4, 12


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    chosen = scene.playback.chosen_wait
    span = chosen if chosen in scene.waits else next(iter(scene.waits), None)
    above = []
    if scene.recording.races:
        n_rows = min(len(script.race_lines(scene, width - 4)) + 2, height - _SHORTEST_PAGE)
        above, height = [script.draw_race(scene, width, n_rows)], height - n_rows
    key = (span, width, height, scene.recording.version)
    return stacked(
        *above, scene.remember("waits page", key, lambda: _draw(scene, moment, span, width, height))
    )


def _draw(scene: Scene, moment: Moment, span: Span | None, width: int, height: int) -> Picture:
    notes = findings.note_lines(scene, width - 4)
    if span is None:
        return stacked(wait_list.draw(scene, moment, width, 3), findings.draw(scene, width, height - 3))
    wait = Wait(scene.recording, span)
    about = _about(scene, wait, width - 4)[: height - 8]
    room = height - len(about) - 2
    notes_height = min(len(notes) + 2, room // 3) if notes and room >= 12 else 0
    room -= notes_height
    list_height = max(3, min(len(scene.waits) + 2, max(_SHORTEST_LIST, room * 2 // 5), room - 3))
    half, rows = width // 2, room - list_height
    thread = scene.recording.threads[span.thread].name
    title = f"{span.name}: {duration(wait.duration)}"
    meanwhile: list[Line] = (
        [[(HIDDEN, "dim")]] if scene.hides_verdicts else _meanwhile(wait, width - half - 4)
    )
    parts = [
        wait_list.draw(scene, moment, width, list_height, span),
        boxed(about, width, len(about) + 2, title, f"at {duration(span.begin)}"),
        beside(
            boxed(call_stack.stack_lines(span.stack, half - 4, rows - 2), half, rows, "Called from", thread),
            boxed(meanwhile, width - half, rows, "What ran meanwhile"),
        ),
    ]
    if notes_height:
        more = "more in the report" if len(notes) > notes_height - 2 else ""
        parts.append(boxed(notes, width, notes_height, "What the records do not say", more))
    return stacked(*parts)


def _worth(scene: Scene, wait: Wait) -> str:
    if not (ranking := scene.ranking):
        return "known when the script has ended" if scene.is_live_script and scene.is_running else PENDING
    setting, word = scene.recording.switches.count_at(wait.span.begin), scene.recording.step_word
    if why_none := ranking.why_none[setting]:
        return f"not known: {why_none}"
    if (gain := ranking.gain_of.get(wait.span)) is None:
        return f"worked out only for the places that wait longest in the steady {word}s"
    of_all = ranking.gain_of_all[setting]
    rest = f", and with no waits at all {shorter_by(of_all)}" if of_all > 1.1 * gain else ""
    own = f"without it a {word} would be {shorter_by(gain)}"
    return f"blocks for {duration(wait.duration)}; {own}{rest} (predicted)"


def _about(scene: Scene, wait: Wait, width: int) -> list[Line]:
    hides_verdicts = scene.hides_verdicts
    names, styles = ("for the queue", "moving bytes", "in the call"), ("wait", "copy", "dim")
    split: Line = []
    for time, name, style in zip(wait.split, names, styles, strict=True):
        if time:
            split += [(f"{'   ' if split else ''}{duration(time)}", f"{style} bold"), (f" {name}", style)]
    rows: dict[str, Line] = {
        "why": [(HIDDEN, "dim") if hides_verdicts else (wait.cause.reason, "strong")],
        "worth": [] if hides_verdicts else [(_worth(scene, wait), "predicted")],
        "for": [(wait.target() + (" (inferred from the times)" if wait.span.is_inferred else ""), "plain")],
        "split": split,
        "to avoid": [(wait.cause.remedy, "plain")] if wait.cause.remedy and not hides_verdicts else [],
    }
    return [
        [(fit("" if i else label, 10), "dim"), *line]
        for label, text in rows.items()
        if text
        for i, line in enumerate(wrapped(text, width - 10))
    ]


def _meanwhile(wait: Wait, width: int) -> list[Line]:
    styles = kernel_styles(wait.recording.table)
    rows: list[tuple[str, int, Style]] = [(name, time, styles[name]) for name, time in wait.meanwhile.items()]
    if wait.unexplained:
        rows.append(("? probably work not in the file", wait.unexplained, "dim"))
    bar_width = width // 5 if width > 50 else 0
    lines: list[Line] = [
        [
            (fit(name, width - bar_width - 10), style),
            (f"{duration(time):>9} ", "plain"),
            *meter(time / max(1, wait.duration), bar_width, style),
        ]
        for name, time, style in sorted(rows, key=lambda row: -row[1])
    ]
    return lines or [[("no kernel", "dim")]]
