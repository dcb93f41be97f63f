"""A script's own source with the line that it is on, what it has printed, and its races."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable

from streamscope.analysis.moment import Moment
from streamscope.common.units import duration
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.visualizer.drawing.highlighting import highlighted
from streamscope.visualizer.drawing.lines import Line, crop, spread
from streamscope.visualizer.drawing.picture import Picture, Zone, boxed
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views.text import opens_the_text

_LOOK_BACK = 16  # calls, for the last one that has a line


def _last_call(moment: Moment) -> Span | None:
    """Only calls of CUDA are recorded, so between two the script is somewhere after the first."""
    thread = moment.thread
    n = bisect_right(thread.times, moment.time)
    return next(
        (span for span in reversed(thread.spans[max(0, n - _LOOK_BACK) : n]) if span and span.source), None
    )


def draw_source(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    recording, call, race = scene.recording, _last_call(moment), None
    if scene.chosen_race is not None and (chosen := recording.races[scene.chosen_race]).time == moment.time:
        race = chosen
    name, _, number = (race.second if race else call.source if call else "").rpartition(":")
    files = recording.script_files
    if name not in files or not number.isdecimal():
        name, number, call = next(iter(files), ""), "0", None
    n_known, current = len(recording.excerpts.get(name, ())), int(number)
    numbers, line_at = scene.remember("source", (name, n_known), lambda: _source(recording, name))
    has_call = call is not None and call.source == f"{name}:{current}"
    rows = height - 2 - has_call
    first = max(0, min(bisect_left(numbers, current) - rows // 2, len(numbers) - rows))
    flagged = {line for race in recording.races for line in (race.first, race.second)}
    lines: list[Line] = []
    for i, n in enumerate(numbers[first : first + max(0, rows)], first):
        mark = ("✗", "error bold") if f"{name}:{n}" in flagged else (" ", "plain")
        line: Line = [mark, (f"{n:>{len(str(numbers[-1]))}} ", "faint"), *line_at(i)]
        if n == current:
            line[1] = (line[1][0], "strong")
            line = [(text, f"{style} raised") for text, style in crop(line, width - 4)]
        lines.append(line)
        if n == current and call and has_call:
            lines.append(_call(moment, call, width - 4))
    ranges = " › ".join(span.name for span in moment.calls if span.kind == "annotation")
    thread = moment.thread.name if len(recording.threads) > 1 else ""
    return boxed(lines, width, height, name or "Source", thread, [(ranges, "brand")] if ranges else None)


def _source(recording: Recording, name: str) -> tuple[list[int], Callable[[int], Line]]:
    """The numbers of the lines that we have, and each in colour."""
    known = recording.lines_of(name)
    numbers = sorted(known)
    n_lines, line_at = highlighted("\n".join(known[n] for n in numbers), "Triton")
    return numbers[:n_lines], line_at


def _call(moment: Moment, call: Span, width: int) -> Line:
    time = duration(min(call.end, moment.time) - call.begin)
    if moment.time >= call.end:
        return spread(
            [(f"  ✓ {call.name}", "dim")], [(f"{'waited' if call.awaited else 'took'} {time}", "dim")], width
        )
    style = "wait bold" if call.awaited else "enqueue bold"
    timer = f"waiting {time}" if call.awaited else time
    return spread([(f"  ▶ {call.name}", style)], [(timer, style)], width)


def _n_printed(scene: Scene) -> int:
    printed = scene.recording.printed
    return len(printed) if scene.is_done else printed.count_at(scene.playback.time)


def printed_lines(scene: Scene, width: int, height: int) -> list[Line]:
    """The last ones."""
    n = _n_printed(scene)
    text = "".join(each.text for each in scene.recording.printed[max(0, n - 16 * height) : n])[
        -2 * width * height :
    ]
    # A progress bar returns to the start of its line, and writes over it.
    last_lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.removesuffix("\n").split("\n")]
    return (
        wrapped([("\n".join(last_lines[-height:]), "plain")], width)[-height:]
        if text
        else [[("nothing yet", "dim")]]
    )


def draw_output(scene: Scene, width: int, height: int) -> Picture:
    def draw() -> Picture:
        lines = printed_lines(scene, width - 4, height - 2)
        return boxed(lines, width, height, "Output", zones=[opens_the_text(width, height)])

    return scene.remember("printed", (_n_printed(scene), scene.recording.first_step, width, height), draw)


def race_lines(scene: Scene, width: int) -> list[Line]:
    race = scene.recording.races[scene.chosen_race or 0]
    problem, fix_begins, fix = race.message.partition("To fix it")
    return wrapped([(problem, "plain"), (fix_begins + fix, "good bold")], width)


def draw_race(scene: Scene, width: int, height: int) -> Picture:
    races, i = scene.recording.races, scene.chosen_race or 0

    def draw() -> Picture:
        title: Line = [("✗ Warning", "wait bold") if races[i].is_warning else ("✗ Race", "error bold")]
        lines = race_lines(scene, width - 4)
        alike = [each for each in races if each.is_warning == races[i].is_warning]
        note = f"{alike.index(races[i]) + 1} of {len(alike)}"
        note += ", whole on page 5" if len(lines) > height - 2 else ""
        return boxed(lines, width, height, title, note, zones=[Zone(0, 0, width - 4, height - 2, "app.race")])

    return scene.remember("race", (i, len(races), width, height), draw)
