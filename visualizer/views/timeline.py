"""The host, each stream and the queue's depth on one time axis. What lies past the playhead is grey."""

import math
from functools import partial

from streamscope.analysis.moment import streams_between
from streamscope.analysis.steps import step_number_at, step_numbers
from streamscope.common.units import counted, duration
from streamscope.tracing.recording import Recording
from streamscope.visualizer.drawing.lines import Line, first_label_that_fits, fit, merged
from streamscope.visualizer.drawing.picture import Picture, Zone, boxed
from streamscope.visualizer.playback import REAL_TIME
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import lanes, step_lanes, stream_lanes
from streamscope.visualizer.views.axis import Axis, Cells, Rows, ticks, with_mark

_LABEL_WIDTH, _WIDEST_LABEL = 11, 24
_ROWS_BELOW_THE_LANES = 2  # the queue's depth, and the axis
_DEEPEST_GRAPH = 8


def n_streams(scene: Scene) -> int:
    moment = scene.playback.moment
    return max(1, len(moment.queues)) if moment else 1


def full_height(scene: Scene) -> int:
    """Passes also get a row for each family of kernel."""
    if scene.recording.is_server:
        return len(lanes.all_lanes(scene.recording)) + 6
    if scene.recording.passes:
        return n_streams(scene) + 13
    return min(30, len(lanes.all_lanes(scene.recording)) + 9)


def label_width(*recordings: Recording) -> int:
    labels = [thread.name for each in recordings for thread in each.threads if thread.launches]
    labels += [track.title for each in recordings for track in each.tracks]
    return max(_LABEL_WIDTH, min(_WIDEST_LABEL, max(map(len, labels), default=0) + 2))


def n_pages(scene: Scene, height: int) -> int:
    """Of lanes, when the timeline fills the screen."""
    return math.ceil(len(lanes.all_lanes(scene.recording)) / max(1, height - 2 - _ROWS_BELOW_THE_LANES))


def rows_of(recording: Recording, axis: Axis, height: int, deepest: int | None = None, page: int = 0) -> Rows:
    """The more height, the more detail. The last row is the axis. The same `deepest` gives the same scale."""
    if recording.is_server and not page:
        return _rows_of_a_server(recording, axis, height)
    shown = _lanes_shown(recording, axis, height, page)
    streams = streams_between(recording, axis.begin, axis.end)
    n_spare = height - _ROWS_BELOW_THE_LANES - len(shown)
    with_families = deepest is None and bool(recording.passes)
    rows = lanes.rows_of(recording, shown, axis, n_spare, with_families=with_families)
    depth = _depth_rows(recording, streams, axis, max(1, height - len(rows) - 1), deepest or 0)
    return [*(rows + depth)[: height - 1], ("", ticks(recording, axis))]


def _rows_of_a_server(recording: Recording, axis: Axis, height: int) -> Rows:
    """What matters most is which step is queued while which one runs."""
    shown = _lanes_shown(recording, axis, height, 0)
    rows = lanes.rows_of(recording, shown, axis, height - 3 - len(shown), with_families=True)
    n_of_host = next(
        (i for i, (label, _) in enumerate(rows) if label == recording.tracks[0].title), len(rows)
    )
    rows[n_of_host:n_of_host] = step_lanes.rows_of(recording, axis)
    return [*rows[: height - 1], ("", ticks(recording, axis))]


def _lanes_shown(recording: Recording, axis: Axis, height: int, page: int) -> list[lanes.Lane]:
    n_rows = height - _ROWS_BELOW_THE_LANES
    if page:
        return lanes.all_lanes(recording, axis)[(page - 1) * n_rows : page * n_rows]
    if recording.is_server:  # the host, then the stream, then the host's helpers
        every = lanes.all_lanes(recording, axis)
        ranked = [every[0], *sorted(every[1:], key=lambda lane: not isinstance(lane, list))]
        return [lane for lane in every if lane in ranked[: max(2, height - 3)]]
    if recording.passes:  # our few streams all matter more than the queue's depth
        return lanes.all_lanes(recording, axis)[: height - 1]
    return lanes.main_lanes(recording, axis, n_rows - (n_rows > 4))


def _depth_rows(recording: Recording, streams: list[int], axis: Axis, height: int, least_top: int) -> Rows:
    graph, top = stream_lanes.depth_lanes(recording, streams, axis, min(height, _DEEPEST_GRAPH), least_top)
    label = first_label_that_fits(label_width(recording) - 1, f"queue ≤{top}", f"queue {top}", "queue")
    gap: Rows = [("", [])] * (height - len(graph))
    return [*gap, (label, graph[0]), *(("", row) for row in graph[1:])]


def draw(scene: Scene, width: int, height: int, *, with_playhead: bool = True, page: int = 0) -> Picture:
    recording, time, labels = scene.recording, scene.playback.time, label_width(scene.recording)
    axis = Axis(*scene.viewport.window(), max(1, width - 4 - labels))
    rows = _remembered_rows(scene, axis, height - 2, page)
    scene.when_idle = partial(_prepare_next_token, scene, axis.columns, height - 2, page)
    *above, (_, scale) = rows
    playhead = axis.column(time) if with_playhead else None
    lines = [lane(label, labels, cells, None if scene.is_still else playhead) for label, cells in above]
    lines.append(lane("", labels, scale if playhead is None else with_mark(scale, playhead, ("▲", "strong"))))

    first, last = (step_number_at(recording, each) + 1 for each in (axis.begin, axis.end - 1))
    subject = (
        f"{recording.step_word} {first}" if first == last else f"{recording.step_word}s {first} to {last}"
    )
    if first == last and (step := scene.playback.step(first - 1)).n_prompt_tokens:
        subject += ", from the prompt"
    elif first == last and not step.is_timed_by_kernel:
        subject += ", not timed by kernel"
    elif first == last and step.name:
        subject += f" of {step_numbers(recording).stop:,}, {fit(step.name, width // 3).rstrip()}"
    notes = [f"{duration(axis.end - axis.begin)} across"]
    if recording.clock_error:
        notes.append(f"device clock ±{duration(recording.clock_error)}")
    if recording.info and recording.info.timing and width >= 140:
        notes.append(recording.info.timing)
    if scene.is_live and recording.is_held and not (scene.is_done or scene.address) and width >= 110:
        notes.append("generation pauses until the playback catches up")
    n_hidden = len(lanes.all_lanes(recording, axis)) - len(_lanes_shown(recording, axis, height - 2, page))
    n_hidden += recording.is_server and height <= 6  # the stream's own lane gave way
    footer: Line = [(f"l: {counted(n_hidden, 'more lane')}", "dim")] if n_hidden else []
    actions = {"click": "app.point({x})", "wheel": "app.zoom_at({by}, {x})", "drag": "app.pan({by})"}
    zone = Zone(labels, 0, axis.columns, height - 2, **actions)
    return boxed(lines, width, height, f"Timeline: {subject}", " · ".join(notes), footer, zones=[zone])


def _remembered_rows(scene: Scene, axis: Axis, height: int, page: int) -> Rows:
    """Odd and even tokens are cached separately, so that preparing the next does not evict this one."""
    recording = scene.recording
    name = f"timeline {step_number_at(recording, axis.begin) % 2}"
    key = (axis, height, page, recording.version)
    return scene.remember(name, key, lambda: rows_of(recording, axis, height, page=page))


def _prepare_next_token(scene: Scene, columns: int, height: int, page: int) -> None:
    """A new token's rows cost as much as all the rest of a frame, so they are made between two frames."""
    number = step_number_at(scene.recording, scene.playback.time) + 1
    is_turning_pages = scene.viewport.fits_token and scene.playback.pace < REAL_TIME
    if is_turning_pages and not scene.recording.is_server and number in step_numbers(scene.recording):
        step = scene.playback.step(number)
        _remembered_rows(scene, Axis(step.begin, max(step.end, step.begin + 1), columns), height, page)


def lane(label: str, width: int, cells: Cells, playhead: int | None = None) -> Line:
    if playhead is not None:
        future = [(text, _ghost(style)) for text, style in merged(cells[playhead + 1 :])]
        cells = [*cells[: playhead + 1], *future]
    return [(fit(label, width - 1) + " ", "dim"), *merged(cells)]


def _ghost(style: str) -> str:
    if " bar" in style:
        return "dim raised"
    return "faint raised" if "waited" in style else "faint alternate"
