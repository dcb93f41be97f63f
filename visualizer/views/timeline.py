"""The host, each stream and the queue's depth on one time axis. What lies past the playhead is grey."""

import re
from collections import defaultdict
from functools import partial

from streamscope.tracing.moment import streams_between
from streamscope.tracing.recording import Recording
from streamscope.tracing.steps import step_number_at, step_numbers
from streamscope.tracing.units import duration
from streamscope.visualizer.ink import Line, fit, merged
from streamscope.visualizer.picture import Picture, Zone, boxed
from streamscope.visualizer.playback import REAL_TIME
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import lanes
from streamscope.visualizer.views.lanes import Axis, Cells

LABEL_WIDTH = 11
_FAMILY_NAMES = {"product": " matrix", "attention": " attention", "small": " small"}
_DEEPEST_GRAPH = 8

Rows = list[tuple[str, Cells]]


def n_streams(scene: Scene) -> int:
    moment = scene.playback.moment
    return max(1, len(moment.queues)) if moment else 1


def full_height(scene: Scene) -> int:
    return n_streams(scene) + 13


def rows_of(recording: Recording, axis: Axis, height: int, deepest: int | None = None) -> Rows:
    """The more height, the more detail. The last row is the axis. Two with one `deepest` look alike."""
    by_name: dict[str, list[int]] = defaultdict(list)
    for stream in (streams := streams_between(recording, axis.begin, axis.end)):
        by_name[recording.tracks[stream].name].append(stream)
    columns = {name: lanes.columns_of(recording, each, axis) for name, each in by_name.items()}
    busiest = [max(column, key=lambda each: each.busy) for column in zip(*columns.values(), strict=True)]
    running = [each.op if each.busy >= 0.5 else None for each in busiest] or [None] * axis.columns
    calls, waits = lanes.host_lanes(recording, running, axis)
    device: Rows = [
        (name, lanes.stream_lane(recording, by_name[name], each, axis)) for name, each in columns.items()
    ]

    spare = height - len(device) - 3
    host: Rows = [("host", calls), ("", waits)]
    if spare < 2:
        host = [("host", lanes.one_host_lane(calls, waits))]
    host += [("", [])] * (spare >= 8)
    if spare >= 6 and deepest is None and (families := lanes.family_lanes(recording, streams, axis)):
        device += [(_FAMILY_NAMES[family], cells) for family, cells in families.items()]
    depth_height = max(1, height - len(host) - len(device) - 1)
    graph, top = lanes.depth_lanes(recording, streams, axis, min(depth_height, _DEEPEST_GRAPH), deepest or 0)
    labels = [f"queue {'≤' * (top < 1000)}{top}" if top < 10_000 else "queue", *[""] * depth_height]
    gap: Rows = [("", [])] * (depth_height - len(graph))
    rows = [*host, *device, *gap, *zip(labels, graph, strict=False)]
    return [*rows[: height - 1], ("", _ticks(recording, axis))]


def draw(scene: Scene, width: int, height: int, *, with_playhead: bool = True) -> Picture:
    recording, time = scene.recording, scene.playback.time
    axis = Axis(*scene.viewport.window(), max(1, width - 4 - LABEL_WIDTH))
    rows = _remembered_rows(scene, axis, height - 2)
    scene.when_idle = partial(_prepare_next_token, scene, axis.columns, height - 2)
    lines = [lane(label, cells, axis.column(time) if with_playhead else None) for label, cells in rows[:-1]]
    ticks = list(rows[-1][1])
    if with_playhead:
        column = axis.column(time)
        for label in re.finditer(r"╵\S+( \S+)?", "".join(letter for letter, _ in ticks)):
            if label.start() <= column < label.end():  # half a figure would mislead
                ticks[label.start() : label.end()] = [(" ", "dim")] * len(label[0])
        ticks[column] = ("▲", "strong")
    lines.append(lane("", ticks))

    first, last = (step_number_at(recording, each) + 1 for each in (axis.begin, axis.end - 1))
    subject = f"token {first}" if first == last else f"tokens {first} to {last}"
    subject += ", from the prompt" * bool(first == last and scene.playback.step(first - 1).n_prompt_tokens)
    notes = [f"{duration(axis.end - axis.begin)} across"]
    if recording.clock_error:
        notes.append(f"device clock ±{duration(recording.clock_error)}")
    if recording.info and recording.info.timing and width >= 140:
        notes.append(recording.info.timing)
    if scene.is_live and recording.is_held and not scene.is_done and width >= 110:
        notes.append("the engine is held until the playhead nears")
    zone = Zone(
        LABEL_WIDTH, 0, axis.columns, height - 2, "app.point({x})", "app.zoom_at({by}, {x})", "app.pan({by})"
    )
    return boxed(lines, width, height, f"Timeline: {subject}", " · ".join(notes), zones=[zone])


def _remembered_rows(scene: Scene, axis: Axis, height: int) -> Rows:
    """Odd and even tokens are kept apart, so that preparing the next one does not push this one out."""
    recording = scene.recording
    name = f"timeline {step_number_at(recording, axis.begin) % 2}"
    return scene.remember(name, (axis, height, recording.version), lambda: rows_of(recording, axis, height))


def _prepare_next_token(scene: Scene, columns: int, height: int) -> None:
    """A new token's rows cost as much as all the rest of a frame, so they are made between two frames."""
    number = step_number_at(scene.recording, scene.playback.time) + 1
    if (
        scene.viewport.fits_token
        and scene.playback.pace < REAL_TIME
        and number in step_numbers(scene.recording)
    ):
        step = scene.playback.step(number)
        _remembered_rows(scene, Axis(step.begin, max(step.end, step.begin + 1), columns), height)


def lane(label: str, cells: Cells, playhead: int | None = None) -> Line:
    if playhead is not None:
        future = [(text, _ghost(ink)) for text, ink in merged(cells[playhead + 1 :])]
        cells = [*cells[: playhead + 1], *future]
    return [(fit(label, LABEL_WIDTH), "dim"), *merged(cells)]


def _ghost(ink: str) -> str:
    return "dim raised" if " bar" in ink else "faint raised" if "waited" in ink else "faint alternate"


def _ticks(recording: Recording, axis: Axis) -> Cells:
    """Time since the start of the first token in view; and marks for holds, wrong reads and a fault."""
    origin = began.time if (began := recording.steps.latest(axis.begin)) else axis.begin
    span = axis.end - axis.begin
    origin = axis.begin if axis.begin - origin > 20 * span else origin  # or every label would read the same
    intervals = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    interval = next((each for each in intervals if each * axis.columns >= 12 * span), span)
    text = ""
    for time in range(-((origin - axis.begin) // interval) * interval, axis.end - origin, interval):
        column, label = axis.column(origin + time), f"╵{_exactly(time)}"
        if len(text) <= column <= axis.columns - len(label):
            text = text.ljust(column) + label
    cells: Cells = [(letter, "dim") for letter in text.ljust(axis.columns)]
    if len(holds := recording.holds.between(axis.begin, axis.end + 1)) < axis.columns // 12:
        for hold in holds:
            cells[axis.column(hold.time)] = ("‖", "brand")
    if len(reads := recording.reads.between(axis.begin, axis.end)) < axis.columns // 6:
        for read in (read for read in reads if read.freshness != "fresh"):
            cells[axis.column(read.time)] = ("✗", "error bold")
    if recording.fault and axis.begin <= recording.fault.time <= axis.end:
        cells[axis.column(recording.fault.time)] = ("!", "error bar bold")
    return cells


def _exactly(nanoseconds: int) -> str:
    unit, scale = next(
        each for each in (("s", 1e9), ("ms", 1e6), ("µs", 1e3), ("ns", 1), ("", 0)) if nanoseconds >= each[1]
    )
    return f"{nanoseconds / scale:g} {unit}" if scale else "0"
