"""The whole screen."""

from streamscope.visualizer.pages import compare, inspect, profile, stream, welcome
from streamscope.visualizer.picture import Picture, picture, stacked
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import header
from streamscope.visualizer.wrapping import wrapped

_PAGES = {"stream": stream.draw, "inspect": inspect.draw, "profile": profile.draw, "compare": compare.draw}
_SMALLEST = (60, 18)


def draw(scene: Scene, width: int, height: int, *, with_footer: bool = True) -> Picture:
    if width < _SMALLEST[0] or height < _SMALLEST[1]:
        advice = (
            f"streamscope needs {_SMALLEST[0]} columns and {_SMALLEST[1]} rows. Enlarge the window, or "
            "press q."
        )
        return picture(wrapped([(advice, "plain")], width), width, height)
    moment, room = None if scene.loading else scene.playback.moment, height - 1 - with_footer
    page = _PAGES[scene.page](scene, moment, width, room) if moment else welcome.draw(scene, width, room)
    footer_key = (scene.page, scene.playback.is_paused, moment is None, width)
    footer = [scene.remember("footer", footer_key, lambda: header.draw_footer(scene, width))] * with_footer
    return stacked(header.draw(scene, width), page, *footer)
