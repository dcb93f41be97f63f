"""Every wait of the host: by what a step would gain without it, or until that is known, longest first."""

from collections.abc import Iterator
from itertools import islice

from streamscope.analysis.moment import Moment
from streamscope.analysis.waits import Wait
from streamscope.common.units import duration, rough_duration
from streamscope.tracing.host_thread import Span
from streamscope.visualizer.drawing.lines import Line, crop, fit, width_of
from streamscope.visualizer.drawing.picture import Picture, Zone, boxed
from streamscope.visualizer.scene import Scene

_NARROWEST_CALLER, _WIDEST_CALLER = 8, 40


def draw(scene: Scene, moment: Moment, width: int, height: int, marked: Span | None = None) -> Picture:
    """The list follows the wait that was chosen last. The one at the playhead has a mark."""
    ranks, chosen = scene.waits, scene.playback.chosen_wait
    rank = ranks.get(chosen, 0) if chosen else 0
    first = max(0, min(rank - (height - 2) // 2, len(ranks) - (height - 2)))
    marked = marked or moment.wait
    if marked and (total := scene.waits_by_line.of(marked)):
        marked = total.longest
    key = (first, marked, width, height, scene.recording.version)
    return scene.remember("wait list", key, lambda: _draw(scene, first, marked, width, height))


def _draw(scene: Scene, first: int, marked: Span | None, width: int, height: int) -> Picture:
    waits = [Wait(scene.recording, span) for span in islice(scene.waits, first, first + height - 2)]
    if not waits:
        has_begun = any(thread.waits for thread in scene.recording.threads)
        text = "The first wait has not ended." if has_begun else "No wait for the device was recorded."
        return boxed([[(text, "plain")]], width, height, "Waits")
    is_by_line = bool(scene.recording.script_files)
    gain_of = ranking.gain_of if (ranking := scene.ranking) else {}
    gains = [f"{_gain(gain_of[each.span])}  " if each.span in gain_of else "" for each in waits]
    gain_width, lines, zones = max(map(len, gains)), [], []
    rows = _by_line(scene, waits) if is_by_line else _each(waits, width - 5 - gain_width)
    for y, (wait, gain, line) in enumerate(zip(waits, gains, rows, strict=True)):
        line.insert(1 + is_by_line, (gain.ljust(gain_width), "predicted"))
        mark, look = ("▶", " raised") if wait.span is marked else (" ", "")
        lines.append([(text, style + look) for text, style in crop([(mark, "wait bold"), *line], width - 4)])
        zones.append(Zone(0, y, width - 4, 1, f"app.wait_ranked({first + y})"))
    zones.append(Zone(0, 0, width - 4, height - 2, wheel="app.wait_back({by})"))
    shown = f"{first + 1} to {first + len(waits)} of {len(scene.waits):,}"
    title = "Waits by line" if is_by_line else f"Waits, {'by gain' if gain_of else 'longest first'}"
    legend = f"gain: predicted, for a {scene.recording.step_word} without it"
    return boxed(lines, width, height, title, shown, [(legend, "dim")] if gain_of else [], zones)


def _gain(gain: int) -> str:
    return f"gain ~{rough_duration(gain)}" if gain else "no gain"


def _each(waits: list[Wait], width: int) -> Iterator[Line]:
    names = max(len(wait.span.name) for wait in waits)
    room = width - 12 - names - min(_WIDEST_CALLER, max(len(wait.caller) for wait in waits) + 2)
    for is_brief in (False, True):
        targets = [
            wait.target(is_brief=is_brief) + (" (inferred)" if wait.span.is_inferred else "")
            for wait in waits
        ]
        if (target_width := max(map(len, targets))) <= room:
            break
    for wait, target in zip(waits, targets, strict=True):
        line: Line = [
            (f"{duration(wait.duration):>8}  ", "wait bold"),
            (fit(wait.span.name, names) + "  ", "strong"),
            (fit(target, target_width), "copy" if wait.copy else "plain"),
        ]
        yield [*line, (f"  {wait.caller}", "dim")] if width - width_of(line) > _NARROWEST_CALLER else line


def _by_line(scene: Scene, waits: list[Wait]) -> Iterator[Line]:
    totals = [total for wait in waits if (total := scene.waits_by_line.of(wait.span))]
    counts = max(len(f"{total.count:,}") for total in totals)
    sources = max(len(wait.span.source) for wait in waits)
    for wait, total in zip(waits, totals, strict=True):
        yield [
            (f"{duration(total.time):>8} ", "wait bold"),
            (f"{total.count:>{counts},}× ", "dim"),
            (fit(wait.span.source, sources) + "  ", "strong"),
            ("" if scene.hides_verdicts else wait.reason, "plain"),
            (f"  {wait.span.name}", "dim"),
        ]
