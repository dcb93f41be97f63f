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
_CARD = _hint("g", "GPUs", "next_card")
_SWITCHES = _hint("s", "switches", "switches")
_ENGINE = [_hint("enter", "ask", "ask"), _SWITCHES]
_WIDTH_FOR_EACH_PAGE = 116


def draw(scene: Scene, width: int) -> Picture:
    last = _hint("?", "help", "help") + _hint("q", "quit", "quit")
    if width >= WIDTH_FOR_TABS:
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


def _pages(scene: Scene, width: int) -> list[Hint]:
    if width >= WIDTH_FOR_TABS:  # the header has them
        return []
    if width < _WIDTH_FOR_EACH_PAGE:
        return [_hint(f"1-{len(PAGES)}", "pages", "next_page")]
    others = [(i, page) for i, page in enumerate(PAGES, 1) if page not in ("stream", scene.page)]
    return [_hint(str(i), page, f"page('{page}')") for i, page in others]


def _wanted(scene: Scene, width: int) -> list[Hint]:
    if not scene.recording.steps:
        return []
    has_engine = scene.is_live and not scene.is_live_script
    race = [_hint("e", "race", "race")] if scene.recording.races else []
    token = _hint("← →", scene.recording.step_word, "token(-1)", "token(1)")
    pages = _pages(scene, width)
    first = [_hint("v", "reveal", "verdicts")] if scene.hides_verdicts else []
    swap = [_hint("b", "swap", "swap")] if scene.other else []
    match scene.page:
        case "waits":
            return [_BACK, *first, _WAIT, _CARD, *race, *pages, *swap]
        case "text":
            return [_BACK, _SCROLL, _hint("pgdn pgup", "page", "leaf(-1)", "leaf(1)"), *pages, *swap]
        case "inspect":
            language = [_hint("tab", "language", "listing()")] if scene.recording.code else []
            return [_BACK, _OPERATION, *language, _SCROLL, *pages, token, *swap]
        case "profile" | "roofline":
            return [_BACK, *first, token, _CARD, *pages, *swap]
        case "compare":
            switches = [_SWITCHES] if has_engine else []
            measured = [_hint("m", "measured", "against_measured")] if scene.measured else []
            return [_BACK, *first, token, _ZOOM, *swap, *switches, _CARD, *measured, *pages]
    hints = [
        _hint("space", "play" if scene.playback.is_paused else "pause", "pause"),
        *first,
        *([_hint("d", "demo", "traffic")] if scene.address else []),
        *(_ENGINE if has_engine else []),
        *race,
        *pages,
        _CARD,
        _hint("- +", "speed", "pace(-1)", "pace(1)"),
        *([] if scene.recording.passes else [_WAIT]),
        *swap,
        token,
        _hint("r", "real time", "real_time"),
        _OPERATION,
        _ZOOM,
    ]
    if has_engine:
        hints += _hint("G", "again", "again"), _hint("x", "stop", "stop")
    hints.append(_hint("w", "save", "save") if scene.is_live else _hint("o", "open", "open"))
    return [*hints, _hint("[ ]", "pan", "pan(-0.25)", "pan(0.25)")]
