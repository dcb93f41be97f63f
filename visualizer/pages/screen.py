"""The whole screen."""

from streamscope.visualizer.drawing.picture import Picture, picture, stacked
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.pages import compare, inspect, profile, stream, text, waits, welcome
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import footer, header

_PAGES = {
    "stream": stream.draw,
    "inspect": inspect.draw,
    "profile": profile.draw,
    "compare": compare.draw,
    "waits": waits.draw,
    "text": text.draw,
}
_FEWEST_COLUMNS, _FEWEST_ROWS = 60, 18


def draw(scene: Scene, width: int, height: int, *, with_footer: bool = True) -> Picture:
    if width < _FEWEST_COLUMNS or height < _FEWEST_ROWS:
        needs = f"streamscope needs {_FEWEST_COLUMNS} columns and {_FEWEST_ROWS} rows."
        return picture(wrapped([(f"{needs} Enlarge the window, or press q.", "plain")], width), width, height)
    moment = scene.playback.moment if scene.can_play else None
    room = height - (2 if with_footer else 1)
    page = _PAGES[scene.page](scene, moment, width, room) if moment else welcome.draw(scene, width, room)
    parts = [header.draw(scene, width), page]
    if with_footer:
        key = (
            scene.page,
            scene.playback.is_paused,
            moment is None,
            scene.recording.step_word,
            bool(scene.recording.races),
            width,
        )
        parts.append(scene.remember("footer", key, lambda: footer.draw(scene, width)))
    return stacked(*parts)
