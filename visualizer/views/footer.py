"""The keys, as many as fit, by importance. Help and quit always do."""

from streamscope.visualizer.drawing.lines import crop, width_of
from streamscope.visualizer.drawing.picture import Button, Picture, buttons
from streamscope.visualizer.scene import PAGES, Scene
from streamscope.visualizer.views.header import WIDTH_FOR_TABS

Hint = list[Button]


def _hint(keys: str, does: str, *actions: str) -> Hint:
    """An action for each key. A click on the words runs the last."""
    caps = [
        Button([(f" {key}", "brand bold raised")], f"app.{action}")
        for key, action in zip(keys.split(), actions, strict=True)
    ]
    return [*caps, Button([(f" {does} ", "plain raised")], f"app.{actions[-1]}")]


_BACK = _hint("esc", "back", "page('stream')")
_WAIT = _hint("k j", "wait", "wait(-1)", "wait(1)")
_OPERATION = _hint(", .", "op", "operation(-1)", "operation(1)")
_ZOOM = _hint("↓ ↑", "zoom", "vertical(-1)", "vertical(1)")
_SCROLL = _hint("↓ ↑", "scroll", "vertical(-1)", "vertical(1)")
_ENGINE = [_hint("enter", "ask", "ask"), _hint("s", "switches", "switches")]


def draw(scene: Scene, width: int) -> Picture:
    last = _hint("?", "help", "help") + _hint("q", "quit", "quit")
    if width >= 120:
        last = _hint("^p", "commands", "command_palette") + last
    room = width - width_of(buttons(last)[0])
    shown: list[Button] = []
    for hint in _wanted(scene, width):
        if width_of(buttons(shown + hint)[0]) <= room:
            shown += hint
    left, left_zones = buttons(shown)
    right, right_zones = buttons(last, room)
    line = [*crop(left, room, "plain raised"), *right]
    return Picture(width, [crop(line, width)], left_zones + right_zones)


def _wanted(scene: Scene, width: int) -> list[Hint]:
    if not scene.recording.steps:
        return []
    has_engine = scene.is_live and not scene.is_live_script
    engine, race = _ENGINE * has_engine, [_hint("e", "race", "race")] * bool(scene.recording.races)
    token = _hint("← →", scene.recording.step_word, "token(-1)", "token(1)")
    match scene.page:
        case "waits":
            return [_BACK, _WAIT, *race]
        case "inspect":
            language = [_hint("tab", "language", "listing()")] * bool(scene.recording.code)
            return [_BACK, _OPERATION, *language, _SCROLL, token]
        case "profile":
            return [_BACK, token]
        case "compare":
            return [_BACK, token, _ZOOM, *([_hint("b", "swap", "swap")] if scene.other else engine)]
    hints = [
        _hint("space", "play" if scene.playback.is_paused else "pause", "pause"),
        _hint("- +", "speed", "pace(-1)", "pace(1)"),
        *engine,
        *race,
        *([] if scene.recording.has_tokens else [_WAIT, _hint("5", "why", "page('waits')")]),
        token,
        _hint("r", "real time", "real_time"),
        _OPERATION,
        _ZOOM,
    ]
    if width < WIDTH_FOR_TABS:
        pages = enumerate(PAGES[1:-1], 2)
        hints += [_hint(str(i), page, f"page('{page}')") for i, page in pages]
    hints += [_hint("g", "again", "again"), _hint("x", "stop", "stop")] * has_engine
    hints.append(_hint("w", "save", "save") if scene.is_live else _hint("o", "open", "open"))
    if width < WIDTH_FOR_TABS and scene.recording.has_tokens:
        hints.append(_hint("5", "waits", "page('waits')"))
    return [*hints, _hint("[ ]", "pan", "pan(-0.25)", "pan(0.25)")]
