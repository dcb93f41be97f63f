"""What a host profiler would show, beside where the device really spent that time."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, groupby
from operator import itemgetter

from streamscope.analysis.breakdown import IDLE, NOT_IN_FILE, UNEXPLAINED, Breakdown, by_kernel
from streamscope.analysis.callers import CallPath, path_of
from streamscope.analysis.moment import Moment
from streamscope.analysis.phases import phase_of
from streamscope.analysis.runs import Run, run_of
from streamscope.common.units import duration
from streamscope.tracing.host_thread import during
from streamscope.tracing.recording import Recording
from streamscope.visualizer.drawing.lines import Line, Style, fit, meter
from streamscope.visualizer.drawing.palette import kernel_styles
from streamscope.visualizer.drawing.picture import Picture, beside, boxed, picture, stacked
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import HIDDEN, Scene
from streamscope.visualizer.views import timeline

_STEPS_PROFILED = 10
_LONG_NAME = 27  # such a name is cut, not left out
_MOST_CALLS = 40_000  # more would delay the page


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    step = moment.step
    recording = scene.recording
    n_calls = sum(
        bisect_left(each.times, step.end) - bisect_left(each.times, step.begin) for each in recording.threads
    )
    n_steps = max(1, min(_STEPS_PROFILED, _MOST_CALLS // (n_calls + 1)))
    run = run_of(step).peers_of(step, n_steps)
    key = (run.numbers, run[-1].end)
    b = scene.remember("profile", key, run.breakdown)
    subject = f"mean of {recording.step_word}s {run.numbers.start + 1} to {run.numbers.stop}"
    if step.n_prompt_tokens:
        subject = "the prompt"
    elif len(run.numbers) == 1:
        subject = f"{recording.step_word} {step.number + 1}"
    loop, sentence = recording.loops.latest(moment.time), scene.verdict_on(step)
    root = (loop.name or "host") if loop else None
    is_hidden = scene.hides_verdicts  # then the page has only what a host profiler would show
    said = [] if is_hidden else wrapped([(sentence, "strong")], width - 2)
    conclusion: list[Line] = [[(" ", "plain"), *row] for row in said]
    lanes = min(timeline.full_height(scene), height - 33) if height >= 40 and not is_hidden else 0
    rows, half = height - lanes - min(5, len(conclusion)), width // 2
    calls, kernels = scene.remember("profile styles", key, lambda: _styles(recording, run, b))
    host = _host(b, root, calls, half - 4, rows - 2)
    if is_hidden:
        device = wrapped([(HIDDEN, "dim")], width - half - 4)
    else:
        host += _during_the_wait(b, kernels, half - 4)
        device = _device(b, kernels, width - half - 4, rows - 2)
    return stacked(
        beside(
            boxed(host, half, rows, "What a host profiler shows", subject),
            boxed(device, width - half, rows, "What the device did", subject),
        ),
        *([timeline.draw(scene, width, lanes)] if lanes else []),
        picture(conclusion, width, height - rows - lanes),
    )


def _styles(recording: Recording, run: Run, b: Breakdown) -> tuple[dict[CallPath, Style], dict[str, Style]]:
    """The colour of each call, and of each kernel. A breakdown lists "copy" and "idle" among the kernels."""
    begin, end = run[0].begin, run[-1].end
    threads = recording.threads
    spans = (
        span for each in threads for own in (each.launches, each.phases) for span in during(own, begin, end)
    )
    calls = {path_of(span): "enqueue" if span.kind == "launch" else phase_of(span) for span in spans}
    calls |= {path: "wait" for path, _ in b.waits}
    others = {"copy": "copy", "memset": "small", IDLE: "dim", NOT_IN_FILE: "dim"}
    return calls, kernel_styles(recording.table) | others


def _flames(
    stacks: dict[CallPath, float], styles: dict[CallPath, Style], total: int, width: int, height: int
) -> list[Line]:
    """A flame graph, three calls high: each call stands on its caller, as wide as its time."""
    columns: list[CallPath] = []
    for path, elapsed in zip(stacks, accumulate(stacks.values()), strict=True):
        columns += [path] * (min(width, round(elapsed / max(1, total) * width)) - len(columns))
    rows: list[Line] = []
    for depth in (3, 2, 1):
        tops: Line = []
        labels: Line = []
        for i, (path, cells) in enumerate(groupby(column[:depth] for column in columns)):
            n = len(list(cells))
            if len(path) < depth:
                tops.append((" " * n, "plain"))
                labels.append((" " * n, "plain"))
                continue
            style = styles[path]
            if i % 2 and depth == 3 and style != "wait":
                style += " alternate"
            share = sum(time for each, time in stacks.items() if each[:depth] == path) / max(1, total)
            names = [f"▏{path[-1]} {share:.0%}", f"▏{path[-1]}"]
            if len(path[-1]) > _LONG_NAME and n > _LONG_NAME // 3:
                names.append(fit(names[1], n))
            text = next((each for each in names if len(each) <= n), "▏")
            tops.append(("▆" * n, style))
            labels.append((fit(text, n), f"{style} bar bold"))
        rows += [tops, labels] if height >= 28 else [labels]
    return rows


def _table(
    heading: str, rows: Iterable[tuple[str, float, Style, str]], b: Breakdown, width: int
) -> list[Line]:
    """Each row is a name, a time, a style, and a remark for when there is room."""
    is_wide = width >= 70
    name_width = 36 if is_wide else min(32, width - 17)
    bar_width = width - name_width - 17 - (12 if is_wide else 0)
    lines: list[Line] = []
    for name, time, style, remark in rows:
        figures = f"{duration(time / max(1, b.n_steps)):>9}{b.share(time):>7.1%} "
        line: Line = [(fit(name, name_width), style), (figures, "plain")]
        if bar_width > 3:
            line += meter(b.share(time), bar_width, style)
        if is_wide:
            line.append((f"{remark:>12}", "dim"))
        lines.append(line)
    return [[], [(heading, "strong")], *lines] if lines else []


def _host(b: Breakdown, root: str | None, phases: dict[CallPath, str], width: int, height: int) -> list[Line]:
    def style(path: CallPath) -> Style:
        phase = phases.get(path, "other")
        return "dim" if not path else "work" if phase == "other" else phase

    order = sorted(b.calls, key=lambda path: (not path, style(path[:1]) != "enqueue", path))
    base = (root,) if root else ()  # a program's paths are three calls high already
    stacks: dict[CallPath, float] = {(*base, *path): b.calls[path] for path in order}
    styles = {stack[:n]: style(stack[len(base) : n]) for stack in stacks for n in range(1, len(stack) + 1)}
    own_times = Counter[str]()
    own_styles: dict[str, Style] = {}
    for path, time in sorted(b.calls.items(), key=itemgetter(1)):
        name = path[-1] if path else root or "no recorded call"
        own_times[name] += time
        own_styles[name] = style(path)
    calls = [(name, time, own_styles[name], "") for name, time in own_times.most_common()]
    lines = _flames(stacks, styles, max(b.duration, sum(b.calls.values())), width, height)
    if not root:  # it has hundreds, and what ran during the wait must not be pushed out of sight
        del calls[max(2, (height - len(lines) - 4) // 2 if b.n_waits else height) :]
    return lines + _table("Time in each call itself", calls, b, width)


def _during_the_wait(b: Breakdown, colours: dict[str, Style], width: int) -> list[Line]:
    if not b.n_waits:
        return []
    wait = max(b.n_waits, key=lambda path: b.calls.get(path, 0))
    during = Counter({kernel: round(time) for (path, kernel), time in b.waits.items() if path == wait})
    rows = ((kernel, time, colours[kernel], "") for kernel, time in during.most_common())
    return _table(f"What ran during {wait[-1]}", rows, b, width)


def _device(b: Breakdown, colours: dict[str, Style], width: int, height: int) -> list[Line]:
    kernels, n_bytes = by_kernel(b.times), by_kernel(b.bytes)
    scale = b.busy / max(1, kernels.total())  # streams that overlap share the time
    stacks: dict[CallPath, float] = {}
    busy = "busy, at most" if b.busy_is_upper_bound else "busy"
    styles: dict[CallPath, Style] = {(busy,): "dim", (NOT_IN_FILE,): "depth", (IDLE,): "faint"}
    for kernel, use in sorted(b.times, key=lambda use: (-kernels[use[0]], use[0], -b.times[use])):
        stacks[busy, kernel, use] = b.times[kernel, use] * scale
        styles[busy, kernel] = styles[busy, kernel, use] = colours[kernel]
    stacks[(NOT_IN_FILE,)] = b.idle.get(UNEXPLAINED, 0)
    stacks[(IDLE,)] = b.duration - b.busy - stacks[(NOT_IN_FILE,)]
    rows = [
        (name, time, colours[name], f"{n_bytes[name] / max(1, time):,.1f} GB/s" if n_bytes[name] else "")
        for name, time in kernels.most_common()
    ]
    needless = "the " if width >= 46 else "the host was "  # what tells two causes apart comes last
    idle = [
        (cause.removeprefix(needless).replace(UNEXPLAINED, "probably work not in the file"), time, "dim", "")
        for cause, time in Counter(b.idle).most_common()
    ]
    flames = _flames(stacks, styles, b.duration, width, height)
    n_kernels = max(3, height - len(flames) - 4 - min(len(idle), 3))
    heading = "Time in each kernel" + (", on all streams" if scale < 0.99 else "")
    heading += ", at most" if b.busy_is_upper_bound else ""
    return flames + _table(heading, rows[:n_kernels], b, width) + _table("Idle, by cause", idle, b, width)
