"""The whole screen: a page between the header and the footer, or a welcome until there is one."""

from streamscope.tracing.records import Status
from streamscope.visualizer.drawing.lines import Line, centered, meter
from streamscope.visualizer.drawing.picture import Picture, as_predicted, picture, stacked
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.pages import compare, inspect, profile, roofline, stream, text, waits
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import footer, header

_PAGES = {
    "stream": stream.draw,
    "inspect": inspect.draw,
    "profile": profile.draw,
    "compare": compare.draw,
    "waits": waits.draw,
    "text": text.draw,
    "roofline": roofline.draw,
}
_FEWEST_COLUMNS, _FEWEST_ROWS = 60, 18
_WELCOME_WIDTH = 72
_STORY = {
    "enqueue": "decode() puts the model's kernels on a stream, and returns.",
    "wait": "The host asks for the logits, and waits in synchronize().",
    "copy": "After the last kernel, a copy brings the logits over.",
    "sample": "The wait ends. The host picks a token, and starts again.",
}


def draw(scene: Scene, width: int, height: int, *, with_footer: bool = True) -> Picture:
    if width < _FEWEST_COLUMNS or height < _FEWEST_ROWS:
        needs = f"streamscope needs {_FEWEST_COLUMNS} columns and {_FEWEST_ROWS} rows."
        return picture(wrapped([(f"{needs} Enlarge the window, or press q.", "plain")], width), width, height)
    moment = scene.playback.moment if scene.can_play else None
    room = height - (2 if with_footer else 1)
    # The other two pages have a place of their own for a notice.
    notice = "" if scene.page in ("stream", "compare") else scene.notice
    said = wrapped([(notice, "brand bold")], width)[:2] if notice else []
    room -= len(said)
    page = _PAGES[scene.page](scene, moment, width, room) if moment else _welcome(scene, width, room)
    parts = [header.draw(scene, width), marked(scene, page), picture(said, width, len(said))]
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


def marked(scene: Scene, page: Picture) -> Picture:
    """If all of it is a prediction. A comparison marks each of its two runs itself."""
    shown = compare.sides(scene) if scene.page == "compare" else [scene]
    return as_predicted(page) if all(each.recording.predicted_for for each in shown) else page


def _welcome(scene: Scene, width: int, height: int) -> Picture:
    """Before the first token: what is about to be shown, and how far the engine is."""
    inside = min(_WELCOME_WIDTH, width - 4)
    lines: list[Line] = [
        centered([("s t r e a m s c o p e", "brand bold")], inside),
        centered([("how a GPU really runs a language model", "dim")], inside),
        [],
        [],
    ]
    for i, (phase, what) in enumerate({} if scene.is_live_script else _STORY.items(), 1):
        lines.append([(f" {i} {phase:<8}", f"{phase} bar bold"), (f"  {what}", "plain")])
        if height >= 20:
            lines.append([])
    lines += [[], *_status(scene, inside)]
    margin: Line = [(" " * ((width - inside) // 2), "plain")]
    above: list[Line] = [[]] * ((height - len(lines) - 1) // 2)
    return picture(above + [margin + line for line in lines], width, height)


def _status(scene: Scene, width: int) -> list[Line]:
    status, failure = scene.recording.status, scene.recording.failure
    if scene.loading or not (scene.is_live or scene.name):
        status = Status(f"Reading {scene.name}", scene.loaded) if scene.name else Status("Choose a recording")
    elif failure or not scene.is_live:
        reason = failure.message if failure else "This recording ends before its first token."
        return wrapped([(reason, "error")], width)
    if status.fraction is None:
        return [centered([(f"{status.text}...", "plain")], width), []]
    progress: Line = [*meter(status.fraction, width - 20, "brand"), (f" {status.fraction:4.0%}", "dim")]
    return [centered([(status.text, "plain")], width), centered(progress, width)]
