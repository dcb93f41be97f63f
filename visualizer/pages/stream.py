"""The main page: the text or the waits, the host beside the stream, and the timeline."""

from streamscope.analysis.moment import Moment
from streamscope.visualizer.drawing.picture import Picture, beside, stacked
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import (
    blocks,
    call_stack,
    findings,
    host,
    meters,
    queue,
    requests,
    script,
    story,
    text,
    timeline,
    wait_list,
)

_STORY_HEIGHT = 3
_NARROWEST_HOST = 47  # which holds the line that waits, and its time


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    story_height = _STORY_HEIGHT + (
        2 if width < 80 and height >= 30 else 0
    )  # on a phone the sentence is longer
    room = height - story_height
    if scene.lanes_page > timeline.n_pages(scene, room):  # only here is the last one known
        scene.lanes_page = 0
    if scene.lanes_page:
        lanes = timeline.draw(scene, width, room, page=scene.lanes_page)
        return stacked(lanes, story.draw(scene, moment, width, story_height))
    if scene.recording.is_server:
        has_phases = height >= 30 and not moment.step.is_partial
        told = story.draw(scene, moment, width, story_height - (height < 30), with_phases=has_phases)
        return stacked(_server(scene, moment, width, height - len(told.lines)), told)
    layout = {"model": _model, "script": _script, "profile": _profile}[scene.recording.kind]
    return stacked(layout(scene, moment, width, room), story.draw(scene, moment, width, story_height))


def _model(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    top = max(4, min(9, height // 5 + 1))
    bottom = min(timeline.full_height(scene) + 1, max(min(timeline.n_streams(scene), 3) + 5, height // 3))
    return stacked(
        _output(scene, width, top),
        _sides(scene, moment, width, height - top - bottom),
        timeline.draw(scene, width, bottom),
    )


def _server(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    bottom = min(timeline.full_height(scene), max(6, height // 4))
    rows = max(4, min(17, (height - bottom) * 3 // 7)) if height >= 18 else 0
    top, right = height - bottom - rows - 1, max(28, min(52, width // 3))
    left = min(width * 3 // 5, max(_NARROWEST_HOST, min(80, width * 2 // 5)))
    parts = [
        beside(requests.draw(scene, moment, width - right, top), blocks.draw(moment, right, top)),
        requests.draw_batch(moment, width),
        timeline.draw(scene, width, bottom),
    ]
    if rows:
        source = host.draw_source(scene, moment, left, rows, with_buffer=False)
        parts.insert(2, beside(source, queue.draw(moment, width - left, rows)))
    return stacked(*parts)


def _profile(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    """With no text to show, the waits and the call stack get the room."""
    top = max(4, min(10, height // 4 + 1 + (height >= 30)))
    bottom = min(timeline.full_height(scene), max(6, height * 3 // 8))
    if not scene.waits:
        above = findings.draw(scene, width, top)
    elif width < 120 and (listed := len(scene.waits) + 2) <= top - 5:
        above = stacked(
            wait_list.draw(scene, moment, width, listed), findings.draw(scene, width, top - listed)
        )
    elif width < 120:
        above = wait_list.draw(scene, moment, width, top)
    else:
        right = max(54, width * 2 // 5)
        above = beside(wait_list.draw(scene, moment, width - right, top), findings.draw(scene, right, top))
    rows, left = height - top - bottom, min(80, max(38, width * 2 // 5))
    times = 6 if rows >= 17 else 0
    stack = [call_stack.draw(moment, left, rows - times)]
    if times:
        stack.append(story.draw_times(scene, moment, left, times))
    sides = beside(stacked(*stack), queue.draw(moment, width - left, rows))
    return stacked(above, sides, timeline.draw(scene, width, bottom))


def _script(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    top = max(4, min(10, height // 4 + 1))
    bottom = min(
        timeline.full_height(scene), max(6 + (height > 18), min(timeline.n_streams(scene) + 7, height // 3))
    )
    rows, left = height - top - bottom, min(100, width * 11 // 20)
    narrow = width * 2 // 5 if width >= 110 else width // 3
    if not scene.recording.races:
        above = [script.draw_output(scene, narrow, top), wait_list.draw(scene, moment, width - narrow, top)]
    elif width < 110 and scene.chosen_race is not None:  # there is no room for the whole of both
        above = [script.draw_race(scene, width, top + 1)]
        rows -= 1
    else:
        above = [script.draw_output(scene, narrow, top), script.draw_race(scene, width - narrow, top)]
    return stacked(
        beside(*above),
        beside(script.draw_source(scene, moment, left, rows), queue.draw(moment, width - left, rows)),
        timeline.draw(scene, width, bottom),
    )


def _output(scene: Scene, width: int, height: int) -> Picture:
    def draw_all() -> Picture:
        candidates = 23 if width < 110 else 32
        if width < 130 or height < 6:
            rest = width - candidates
            return beside(
                text.draw_text(scene, rest, height, meters.as_line(scene, rest - 6)),
                text.draw_candidates(scene, candidates, height),
            )
        speed = min(54, width // 3 - 2)
        return beside(
            text.draw_text(scene, width - candidates - speed, height),
            text.draw_candidates(scene, candidates, height),
            meters.draw(scene, speed, height),
        )

    recording, time = scene.recording, scene.playback.time
    counts = (each.count_at(time) for each in (recording.steps, recording.tokens, recording.guesses))
    progress = (recording.first_step, *counts)
    return scene.remember("output", (progress, scene.is_done, width, height), draw_all)


def _sides(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    left = min(width * 3 // 5, max(_NARROWEST_HOST, min(80, width * 2 // 5)))
    times = 0 if height < 17 else 2 + max(5, len(scene.playback.story(moment.step.number).totals))
    buffer = 0 if height < 12 else 3
    parts = [host.draw_source(scene, moment, left, height - times - buffer, with_buffer=not buffer)]
    if buffer:
        parts.append(host.draw_buffer(moment, left, buffer))
    if times:
        parts.append(story.draw_times(scene, moment, left, times))
    return beside(stacked(*parts), queue.draw(moment, width - left, height))
