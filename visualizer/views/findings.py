"""What limits a program, and what its profile does not say."""

from streamscope.common.units import counted
from streamscope.visualizer.drawing.lines import Line
from streamscope.visualizer.drawing.picture import Picture, Zone, boxed
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import Scene


def verdict_lines(scene: Scene, width: int) -> list[Line]:
    heading, colon, rest = scene.verdict_at(scene.playback.time).partition(":")
    return wrapped([(heading + colon, "strong"), (rest, "plain")], width)


def _notes(scene: Scene) -> list[str]:
    is_unchecked = scene.recording.unchecked and not (scene.is_running or scene.loading)
    return [*([scene.race_verdict] if is_unchecked else []), *scene.recording.notes]


def note_lines(scene: Scene, width: int) -> list[Line]:
    return [
        [("  " if i else "? ", "brand bold"), *line]
        for note in _notes(scene)
        for i, line in enumerate(wrapped([(note, "dim")], width - 2))
    ]


def draw(scene: Scene, width: int, height: int) -> Picture:
    def compute() -> Picture:
        lines, notes = verdict_lines(scene, width - 4), note_lines(scene, width - 4)
        if has_room := len(lines) + len(notes) <= height - 2:
            lines += notes
        more = "" if has_room or not notes else f"5: {counted(len(_notes(scene)), 'note')} on the file"
        zone = Zone(0, 0, width - 4, height - 2, "app.page('waits')")
        return boxed(lines, width, height, "What limits it", more, zones=[zone])

    return scene.remember("findings", (width, height, scene.recording.version), compute)
