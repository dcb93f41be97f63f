"""The screen at a chosen token, with no terminal: for a slide, or a notebook."""

from streamscope.tracing.analysis.steps import step_number_at, step_numbers
from streamscope.tracing.recording import Recording
from streamscope.visualizer.drawing.picture import stacked
from streamscope.visualizer.export.svg import to_svg
from streamscope.visualizer.pages import screen
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import findings, header, meters, timeline, wait_list

_SLIDE = (150, 40)  # in cells: about 16 by 9
_NOTEBOOK_WIDTH = 110


def scene_at(recording: Recording, token: int | None, name: str = "") -> Scene:
    """Paused in the middle of that token's longest phase. By default, of an early one that is typical."""
    if not (numbers := step_numbers(recording)):
        raise ValueError("the recording has no tokens: the run ended before the first")
    if token is not None and token - 1 not in numbers:
        raise ValueError(f"there is no {recording.step_word} {token}: the recording has 1 to {numbers.stop}")
    scene = Scene(recording, name=name)
    number = numbers[min(5, len(numbers) - 1)] if token is None else token - 1
    if token is None and not recording.has_tokens:
        number = step_number_at(recording, scene.playback.time)
    story = scene.playback.story(number)
    longest = story.longest(story.totals.most_common(1)[0][0])
    scene.playback.seek((longest.begin + longest.end) // 2)
    scene.playback.is_paused = True
    return scene


def screen_still(recording: Recording, token: int | None, theme: str, name: str = "") -> str:
    return to_svg(screen.draw(scene_at(recording, token, name), *_SLIDE, with_footer=False), theme)


def timeline_still(recording: Recording, token: int | None, theme: str) -> str:
    scene = scene_at(recording, token)
    parts = [
        header.draw(scene, _NOTEBOOK_WIDTH),
        timeline.draw(scene, _NOTEBOOK_WIDTH, timeline.full_height(scene), with_playhead=False),
    ]
    if recording.has_tokens:
        parts.append(meters.draw(scene, _NOTEBOOK_WIDTH, 6))
    else:
        inside = _NOTEBOOK_WIDTH - 4
        n_lines = len(findings.verdict_lines(scene, inside) + findings.note_lines(scene, inside))
        parts.append(findings.draw(scene, _NOTEBOOK_WIDTH, n_lines + 2))
        if scene.waits and (moment := scene.playback.moment):
            parts.append(wait_list.draw(scene, moment, _NOTEBOOK_WIDTH, min(len(scene.waits), 5) + 2))
    return to_svg(stacked(*parts), theme)
