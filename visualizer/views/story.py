"""The token's phases with the present one lit, and the sentence that explains it."""

from streamscope.common.units import duration
from streamscope.tracing.analysis.moment import Moment
from streamscope.tracing.analysis.phases import Phase
from streamscope.visualizer.drawing.lines import Line, fit, meter, spread, width_of
from streamscope.visualizer.drawing.picture import Button, Picture, Zone, boxed, buttons, picture
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.playback import BY_OPERATION, REAL_TIME
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.sentences import sentence

_WORTH_LINGERING = 0.1


def _seek(phase: Phase) -> str:
    return f"app.seek({(phase.begin + phase.end) // 2})"


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    playback = scene.playback
    phases, now = playback.phases(moment.step.number), playback.phase
    chips = [Button([(" ", "plain")])]
    for i, phase in enumerate(phases, 1):
        ink = phase.name if phase.end <= moment.time else "dim"
        if phase == now:
            ink = f"{phase.name} bar bold"
        if i > 1:
            chips.append(Button([("›", "faint")]))
        chips.append(Button([(f" {i} {phase.name} ", ink)], _seek(phase)))
    line, zones = buttons(chips)

    share = now.duration / max(1, moment.step.end - moment.step.begin)
    if share < _WORTH_LINGERING and playback.pace not in (BY_OPERATION, REAL_TIME) and not scene.is_done:
        long = f"lingering: this took only {duration(now.duration)}, {share:.1%} of the token "
        short = f"lingering on {duration(now.duration)} "
        line = spread(line, [(long if len(long) < width - width_of(line) else short, "dim")], width)
    notice = scene.notice or (scene.awaited and f"{scene.awaited}...")
    text: Line = [(notice, "brand bold")] if notice else sentence(scene, moment)
    rows: list[Line] = [[(" ", "plain"), *row] for row in wrapped(text, width - 2)]
    return picture([line, *rows], width, height, zones)


def draw_times(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    """The phases again, to scale."""
    whole, lines, zones = max(1, moment.step.end - moment.step.begin), [], []
    for y, phase in enumerate(scene.playback.phases(moment.step.number)):
        so_far = max(0, min(moment.time + 1, phase.end) - phase.begin)
        figures = f"{duration(so_far):>9}{so_far / whole:>7.1%}" if so_far else ""
        name: Line = [(fit(f"{y + 1} {phase.name}", 11), "plain" if so_far else "dim")]
        lines.append([*name, *meter(so_far / whole, width - 31, phase.name), (figures, phase.name)])
        zones.append(Zone(0, y, width - 4, 1, _seek(phase)))
    return boxed(lines, width, height, "Where this token's time goes", zones=zones)
