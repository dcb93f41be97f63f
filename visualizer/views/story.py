"""The token's phases with the present one lit, and the sentence that explains it."""

from streamscope.analysis.moment import Moment
from streamscope.analysis.phases import time_in_phases
from streamscope.common.units import duration
from streamscope.visualizer.drawing.lines import Line, fit, meter, spread, width_of
from streamscope.visualizer.drawing.picture import Button, Picture, Zone, boxed, buttons, picture
from streamscope.visualizer.drawing.wrapping import first_lines, wrapped
from streamscope.visualizer.playback import BY_OPERATION, REAL_TIME, Story
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.sentences import sentence
from streamscope.visualizer.views.host_lanes import PHASE_MARKS

_WORTH_SAYING = 0.1


def _seek(story: Story, phase: str) -> str:
    _, begin, end = story.longest(phase)
    return f"app.seek({(begin + end) // 2})"


def _marked(phase: str) -> str:
    return f"{PHASE_MARKS.get(phase, ' ')} {phase}"


def draw(scene: Scene, moment: Moment, width: int, height: int, *, with_phases: bool = True) -> Picture:
    if not with_phases:
        return picture(_sentence(scene, moment, width, height), width, height)
    playback = scene.playback
    story, now = playback.story(moment.step.number), playback.stretch.phase
    chips, begun = [Button([(" ", "plain")])], time_in_phases(story.stretches, moment.time + 1)
    for i, phase in enumerate(story.shown):
        style = f"{phase} bar bold" if phase == now else phase if phase in begun else "dim"
        if i:
            chips.append(Button([("›", "faint")]))
        chips.append(Button([(f" {_marked(phase).lstrip()} ", style)], _seek(story, phase)))
    line, zones = buttons(chips)

    time, is_slowed = story.totals[now], now in story.shown and playback.pace not in (BY_OPERATION, REAL_TIME)
    share = time / max(1, story.totals.total())
    if share < _WORTH_SAYING and is_slowed and not (scene.is_done or scene.is_still):
        long = (
            f"slowed more: this took only {duration(time)}, {share:.1%} of the {scene.recording.step_word} "
        )
        short = f"it took {duration(time)} "
        line = spread(line, [(long if len(long) < width - width_of(line) else short, "dim")], width)
    return picture([line, *_sentence(scene, moment, width, height - 1)], width, height, zones)


def _sentence(scene: Scene, moment: Moment, width: int, height: int) -> list[Line]:
    notice = scene.notice or (scene.awaited and f"{scene.awaited}...")
    text: Line = [(notice, "brand bold")] if notice else sentence(scene, moment)
    return [[(" ", "plain"), *row] for row in first_lines(wrapped(text, width - 2), height, width - 2)]


def draw_times(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    """The phases again, to scale."""
    story, lines, zones = scene.playback.story(moment.step.number), [], []
    whole, so_far = max(1, story.totals.total()), time_in_phases(story.stretches, moment.time + 1)
    for y, phase in enumerate(dict.fromkeys([*story.shown, *story.totals])):
        time = so_far[phase]
        figures = f"{duration(time):>9}{time / whole:>7.1%}" if time else ""
        name = fit(_marked(phase), 11)
        lines.append(
            [(name, "plain" if time else "dim"), *meter(time / whole, width - 31, phase), (figures, phase)]
        )
        zones.append(Zone(0, y, width - 4, 1, _seek(story, phase)))
    return boxed(lines, width, height, f"Where this {scene.recording.step_word}'s time goes", zones=zones)
