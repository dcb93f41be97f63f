"""One token's timeline and its figures: what a notebook shows where nothing may play."""

from streamscope.visualizer.drawing.picture import Picture, stacked
from streamscope.visualizer.export.framing import pause_at
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import findings, header, meters, timeline, wait_list

_WIDTH = 110


def thumbnail(scene: Scene, token: int | None) -> Picture:
    pause_at(scene, token)
    parts = [
        header.draw(scene, _WIDTH),
        timeline.draw(scene, _WIDTH, timeline.full_height(scene), with_playhead=False),
    ]
    if scene.recording.tokens:
        parts.append(meters.draw(scene, _WIDTH, 6))
    else:
        n_lines = len(findings.verdict_lines(scene, _WIDTH - 4) + findings.note_lines(scene, _WIDTH - 4))
        parts.append(findings.draw(scene, _WIDTH, n_lines + 2))
        if scene.waits and (moment := scene.playback.moment):
            parts.append(wait_list.draw(scene, moment, _WIDTH, min(len(scene.waits), 5) + 2))
    return stacked(*parts)
