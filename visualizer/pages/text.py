"""The conversation, or what a script has printed, up to the playhead. It scrolls back to the start."""

from streamscope.analysis.moment import Moment
from streamscope.visualizer.drawing.picture import Picture, Zone, boxed
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import requests, script, text


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    if not scene.has_text:
        return boxed([[("A profile holds no text.", "dim")]], width, height, "Text")
    rows, scroll = height - 2, max(0, scene.text_scroll)
    wanted = rows + scroll + 1  # one more, to know whether the start is in sight
    recording = scene.recording
    is_output = not (recording.questions or recording.tokens or recording.is_server)
    if recording.is_server:
        lines = requests.conversations(recording, moment.time, width - 4, wanted)
    elif is_output:
        lines = script.printed_lines(scene, width - 4, wanted)
    else:
        lines = text.conversation(scene.recording, moment.time, width - 4, wanted, has_whole_questions=True)
    scene.text_scroll = min(scroll, max(0, len(lines) - rows))  # only here is the start known
    first = max(0, len(lines) - rows - scene.text_scroll)
    note = (
        "↑ earlier"
        if first
        else "older tokens are only in the saved file"
        if scene.recording.first_step
        else ""
    )
    return boxed(
        lines[first : first + rows],
        width,
        height,
        "Output" if is_output else "Text",
        note,
        [("↓ later", "dim")] if scene.text_scroll else None,
        [Zone(0, 0, width - 4, rows, wheel="app.vertical({by})")],
    )
