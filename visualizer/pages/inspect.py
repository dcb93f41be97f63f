"""One operation: its three times, its traffic, and its code in each language."""

import math

from streamscope.analysis.callers import launch_of
from streamscope.analysis.intervals import at_most, launch_part
from streamscope.analysis.moment import Moment
from streamscope.common.units import counted, duration, size
from streamscope.tracing.records import Place
from streamscope.tracing.track import Op
from streamscope.visualizer.drawing.highlighting import highlighted
from streamscope.visualizer.drawing.lines import Line, Style, meter, spread, width_of
from streamscope.visualizer.drawing.palette import op_style
from streamscope.visualizer.drawing.picture import Button, Picture, Zone, beside, boxed, buttons, stacked
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import call_stack, timeline

_NO_KERNEL = "A copy runs no kernel: it is a memcpy that waits for its turn in the queue."
_TIMED_AS_ONE = (
    "Timing each kernel would slow a GPU down, so at real time most tokens have their kernels timed as one. "
    "The first tokens of an answer have each kernel's time and code, and so do those made in slow motion."
)


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    if not (op := scene.playback.operation):
        return boxed([[("No operation has finished yet.", "dim")]], width, height, "Inspect")
    if width < 120 or height < 28:
        half = width // 2
        facts = beside(_times(scene, op, half, 5), _traffic(scene, op, width - half, 5))
        return stacked(facts, _code(scene, op, width, height - 5))
    left, lanes = 50, min(timeline.n_streams(scene), 3) + 6
    upper = height - lanes
    neighbours = _neighbours(scene, op, left, upper - 14)
    facts = stacked(_times(scene, op, left, 6), _traffic(scene, op, left, 8), neighbours)
    return stacked(beside(facts, _code(scene, op, width - left, upper)), timeline.draw(scene, width, lanes))


def _times(scene: Scene, op: Op, width: int, height: int) -> Picture:
    launched = scene.recording.launch_time(op)
    delay = 0 if launched is None else op.start - launched
    parts: list[tuple[str, int, Style]] = [
        ("launch cost", op.cost, "enqueue"),
        ("queue delay", delay, "wait"),
        ("run time", op.duration, op_style(op.info)),
    ]
    bound = at_most(launch_part(scene.recording, op))
    longest = max(1, *(time for _, time, _ in parts))
    lines: list[Line] = [
        [
            (f"{name:<12}", "dim"),
            (f"{(bound if name == 'run time' else '') + duration(max(0, time)):>8} ", "strong"),
            *meter(time / longest, width - 25, style),
        ]
        for name, time, style in parts
    ]
    if not op.cost:
        lines[0] = [("launch cost ", "dim"), ("none: part of a graph", "plain")]
    if launched is None:
        lines[:2] = [[(f"{name:<12}", "dim"), ("not in the file", "plain")] for name, *_ in parts[:2]]
    elif delay < 0 and not op.n_tokens:
        lines[1] = [("queue delay ", "dim"), ("unknown: the clocks disagree", "plain")]
    is_interval = scene.recording.info and scene.recording.info.timing
    lines.append([(f"on {scene.recording.tracks[op.stream].title}, operation {op.number + 1:,}", "dim")])
    note = "includes the launch" if bound else "between events" if is_interval else ""
    return boxed(lines, width, height, op.info.title, note)


def _traffic(scene: Scene, op: Op, width: int, height: int) -> Picture:
    def row(name: str, value: str, remark: str) -> Line:
        return [(f"{name:<7}", "dim"), (value, "strong"), (f"  {remark}" if remark else "", "dim")]

    recording, time = scene.recording, max(1, op.duration)
    axes = list(op.info.grid)
    while len(axes) > 1 and axes[-1] <= 1:
        axes.pop()
    grid, ceiling = " × ".join(f"{n:,}" for n in axes), recording.info and recording.info.bandwidth
    lines = []
    if op.info.n_kernels > 1:
        lines.append(row("kernels", f" {op.info.n_kernels:,}", ""))
    elif op.info.full_name and min(axes):
        lines.append(row("grid", grid, "blocks"))
    elif op.info.variant:
        lines.append(row("grid", grid, counted(math.prod(axes), "program") if len(axes) > 1 else ""))
    speed = f"{op.flops / time:,.1f} GFLOP/s" if op.flops else ""
    lines.append(row("bytes", size(op.bytes) if op.bytes else "not recorded", speed))
    if op.bytes and op.duration:
        lines.append(
            row("memory", f"{op.bytes / time:,.1f} GB/s", f"a plain read: {ceiling:,.1f}" if ceiling else "")
        )
    if (awaited := recording.dependencies.get(Place(op.stream, op.number + 1))) and recording.op_before(
        awaited
    ):
        lines.append(row("after", recording.tracks[awaited.stream].title, f"operation {awaited.n_ops:,}"))
    if code := recording.code.get(op.info.variant):
        constants = "  ".join(f"{name}={value}" for name, value in code.constants.items())
        lines += wrapped([(constants, "small")], width - 4)
    note = "bytes: the least it needs" if op.info.kernel and op.bytes else ""
    return boxed(lines, width, height, op.info.kernel if code else op.info.kind, note)


def _neighbours(scene: Scene, op: Op, width: int, height: int) -> Picture:
    track = scene.recording.tracks[op.stream]
    first = max(0, op.number - track.first - (height - 2) // 2)
    ops = list(scene.recording.ops(op.stream, first, min(len(track.ends), first + height - 2)))
    lines, zones = [], []
    for y, each in enumerate(ops):
        mark, look = ("▶ ", " bold raised") if each == op else ("  ", "")
        name: Line = [(mark + each.info.title, op_style(each.info) + look)]
        time = at_most(launch_part(scene.recording, each)) + duration(each.duration)
        lines.append(spread(name, [(time, f"dim{look}")], width - 4, f"plain{look}"))
        zones.append(Zone(0, y, width - 4, 1, f"app.inspect({each.stream}, {each.number})"))
    zones.append(Zone(0, 0, width, height, wheel="app.operation_back({by})"))
    return boxed(lines, width, height, "Before and after", zones=zones)


def _origin(scene: Scene, op: Op, width: int, height: int) -> Picture:
    """A profile has no code, but it has the calls that led to the launch, and the kernel's whole name."""
    lines: list[Line] = [[("Its launch is not in the file, so its caller is unknown.", "dim")]]
    if launch := launch_of(scene.recording, op):
        lines = call_stack.stack_lines(launch.stack, width - 4, len(launch.stack))
    if op.info.full_name:
        name = scene.remember(
            "name", (op.info.full_name, width), lambda: wrapped([(op.info.full_name, "plain")], width - 4)
        )
        lines += [[], [("The kernel's whole name", "strong")], *name]
    scene.scroll = max(0, min(scene.scroll, len(lines) - (height - 2)))
    zone = Zone(0, 0, width - 4, height - 2, wheel="app.vertical({by})")
    thread = scene.recording.threads[launch.thread].name if launch else ""
    return boxed(lines[scene.scroll :], width, height, "Launched from", thread, zones=[zone])


def _code(scene: Scene, op: Op, width: int, height: int) -> Picture:
    code, rows = scene.recording.code.get(op.info.variant), height - 2
    if not code and not scene.recording.passes:
        return _origin(scene, op, width, height)
    if not (code and code.listings):
        why = "The recording has no code for this kernel." if op.info.kernel else _NO_KERNEL
        why = _TIMED_AS_ONE if op.info.n_kernels > 1 else why
        return boxed(wrapped([(why, "dim")], width - 4), width, height, "Code")
    languages = list(code.listings)
    language = languages[scene.listing % len(languages)]
    n_lines, lines_of = scene.remember(
        "code", (code.variant, language), lambda: highlighted(code.listings[language], language)
    )
    scene.scroll = max(0, min(scene.scroll, n_lines - rows * 2 // 3))  # only here is its limit known
    first = last = scene.scroll
    lines: list[Line] = []
    while len(lines) < rows and last < n_lines:
        line, last = lines_of(last), last + 1
        parts = wrapped(line, width - 9) if width_of(line) > width - 9 else [line]
        lines += [[("     " if i else f"{last:>4} ", "faint"), *part] for i, part in enumerate(parts)]
    tabs = [
        Button([(f" {each} ", "brand bar bold" if each == language else "dim")], f"app.listing({i})")
        for i, each in enumerate(languages)
    ]
    title, zones = buttons(tabs, 1, -1)
    zones.append(Zone(0, 0, width - 4, rows, wheel="app.vertical({by})"))
    return boxed(lines, width, height, title, f"lines {first + 1} to {last} of {n_lines}", zones=zones)
