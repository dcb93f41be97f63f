"""Always in sight: live or replay, on which device, and at what speed. And at the bottom, the keys."""

from streamscope.tracing.switches import flags
from streamscope.visualizer.ink import Line, crop, first_that_fits, width_of
from streamscope.visualizer.picture import Button, Picture, buttons
from streamscope.visualizer.playback import BY_OPERATION
from streamscope.visualizer.scene import PAGES, Scene

_WIDTH_FOR_TABS = 150


def draw(scene: Scene, width: int) -> Picture:
    mode = Button(
        [(" LIVE " if scene.is_live else " REPLAY ", "good bar bold" if scene.is_live else "brand bar bold")]
    )
    speed = Button([(f" {_speed(scene)} ", "strong raised")], "app.pause")
    tabs = [
        Button(
            [(f" {i} {page} ", "brand bold raised underline" if page == scene.page else "dim raised")],
            f"app.page('{page}')",
        )
        for i, page in enumerate(PAGES, 1)
    ]
    right = [*(tabs if width >= _WIDTH_FOR_TABS else []), Button([(" ", "plain raised")]), mode, speed]
    room = width - width_of(buttons(right)[0])
    line, zones = buttons(right, room)
    return Picture(width, [crop([*crop(_setting(scene, room), room, "plain raised"), *line], width)], zones)


def _setting(scene: Scene, width: int) -> Line:
    brand: Line = [(" streamscope", "brand bold raised")]
    info, switched = scene.recording.info, scene.recording.switches.latest(scene.playback.time)
    if not (info and switched):
        return brand
    model: Line = [("  " + info.model.rstrip("/").rpartition("/")[2], "strong raised")]
    device: Line = [("  " + switched.device, "plain raised")]
    switches: Line = [("  " + flags(switched.switches), "wait raised")]
    chosen: Line = [(switches[0][0].replace(" --launch eager", "").rstrip(), "wait raised")]
    machine: Line = [] if scene.is_live else [(f"  recorded on {info.machine}", "dim raised")]
    return first_that_fits(
        width,
        brand + model + device + switches + machine,
        brand + model + device + switches,
        brand + model + device + chosen,
        brand + device + chosen,
        device + chosen,
    )


def _speed(scene: Scene) -> str:
    playback = scene.playback
    if not scene.recording.steps:
        return "failed" if scene.recording.failure else "starting"
    slowdown = float(f"{1 / playback.rate:.2g}")
    speed = (
        "op by op"
        if playback.pace == BY_OPERATION
        else f"1/{slowdown:,g}"
        if slowdown > 1
        else "1× real time"
    )
    if slowdown >= 1e5 and playback.pace != BY_OPERATION:
        speed = f"1/{slowdown:,.0f}"
    state = "■ done" if scene.is_done else "‖ paused" if playback.is_paused else "▶"
    if scene.is_live and scene.recording.failure:
        return f"✗ no engine, {speed}"
    return f"{state} {speed:>8}" if state == "▶" else f"{state}, {speed}"


def draw_footer(scene: Scene, width: int) -> Picture:
    """As many as fit, by importance. Help and quit always do."""

    def key(name: str, does: str, *actions: str) -> list[Button]:
        names = name.split() if len(actions) > 1 else [name]
        caps = [
            Button([(f" {each}", "brand bold raised")], f"app.{action}")
            for each, action in zip(names, actions, strict=True)
        ]
        return [*caps, Button([(f" {does} ", "plain raised")], f"app.{actions[-1]}")]

    token, operation = (
        key("← →", "token", "token(-1)", "token(1)"),
        key(", .", "op", "operation(-1)", "operation(1)"),
    )
    zoom, back = key("↓ ↑", "zoom", "vertical(-1)", "vertical(1)"), key("esc", "back", "page('stream')")
    play = [
        key("space", "play" if scene.playback.is_paused else "pause", "pause"),
        key("- +", "speed", "pace(-1)", "pace(1)"),
    ]
    pages = [
        key(str(i), page, f"page('{page}')")
        for i, page in enumerate(PAGES, 1)
        if i > 1 and width < _WIDTH_FOR_TABS
    ]
    real_time = key("r", "real time", "real_time")
    engine = [key("enter", "ask", "ask"), key("s", "switches", "switches")] if scene.is_live else []
    rare = (
        [key("g", "again", "again"), key("x", "stop", "stop"), key("w", "save", "save")]
        if scene.is_live
        else [key("o", "open", "open")]
    )
    wanted = {
        "stream": [
            *play,
            *engine,
            token,
            real_time,
            operation,
            zoom,
            *pages,
            *rare,
            key("[ ]", "pan", "pan(-0.25)", "pan(0.25)"),
        ],
        "inspect": [
            back,
            operation,
            key("tab", "language", "listing()"),
            key("↓ ↑", "scroll", "vertical(-1)", "vertical(1)"),
            token,
        ],
        "profile": [back, token],
        "compare": [back, token, zoom, *([key("b", "swap", "swap")] if scene.other else engine)],
    }[scene.page]
    last = [
        *(key("^p", "commands", "command_palette") if width >= 120 else []),
        *key("?", "help", "help"),
        *key("q", "quit", "quit"),
    ]
    room = width - width_of(buttons(last)[0])
    shown: list[Button] = []
    for each in wanted if scene.recording.steps else []:
        shown += each if width_of(buttons(shown + each)[0]) <= room else []
    (left, left_zones), (right, right_zones) = buttons(shown), buttons(last, room)
    return Picture(
        width, [crop([*crop(left, room, "plain raised"), *right], width)], left_zones + right_zones
    )
