"""Always in sight: live or replay, on which device, and at what speed."""

from streamscope.common.switches import flags
from streamscope.visualizer.drawing.lines import Line, crop, first_that_fits, fit_path, width_of
from streamscope.visualizer.drawing.picture import Button, Picture, buttons
from streamscope.visualizer.playback import BY_OPERATION, Playback
from streamscope.visualizer.scene import PAGES, Scene

WIDTH_FOR_TABS = 150
_NOT_MEASURED: Line = [("  estimated, and not run on a GPU", "dim raised")]


def draw(scene: Scene, width: int) -> Picture:
    mode = (" LIVE ", "good bar bold") if scene.is_live else (" REPLAY ", "brand bar bold")
    if card := scene.recording.predicted_for:
        mode = (f" PREDICTED for {card:.20} ", "predicted bar bold")
    right = _tabs(scene) if width >= WIDTH_FOR_TABS and not scene.is_exported else []
    if warning := cut_short(scene):
        right.append(Button([(" ", "plain raised"), (f" {warning} ", "error bar bold")]))
    right.append(Button([(" ", "plain raised"), mode]))
    if scene.wanted_card and not scene.loading and (scene.playback.is_paused or not scene.is_running):
        right.append(Button([(f" predicting for {scene.wanted_card}... ", "predicted bold raised")]))
    elif not scene.is_still:
        right.append(Button([(f" {_state(scene)} ", "strong raised")], "app.pause"))
    room = width - width_of(buttons(right)[0])
    line, zones = buttons(right, room)
    return Picture(width, [crop([*crop(_setting(scene, room), room, "plain raised"), *line], width)], zones)


def cut_short(scene: Scene) -> str:
    """Empty if all that is shown is whole."""
    if not (scene.other and scene.page == "compare"):
        return "cut short" if scene.recording.cut_because else ""
    letters = [letter for letter, each in [("A", scene), ("B", scene.other)] if each.recording.cut_because]
    return f"{', '.join(letters)} cut short" if letters else ""


def _tabs(scene: Scene) -> list[Button]:
    tabs = []
    for i, page in enumerate(PAGES, 1):
        style = "brand bold raised underline" if page == scene.page else "dim raised"
        tabs.append(Button([(f" {i} {page} ", style)], f"app.page('{page}')"))
    return tabs


def _setting(scene: Scene, width: int) -> Line:
    brand: Line = [(" streamscope", "brand bold raised")]
    info, switched = scene.recording.info, scene.recording.switches.latest(scene.playback.time)
    file = scene.name or (info.model if info and not info.dtype else "")
    name: Line = [(f"  {fit_path(file, max(16, width // 3))}", "strong raised")] if file else []
    if info and info.kind != "model" and info.predicted_for:
        return first_that_fits(width, brand + name + _NOT_MEASURED, name + _NOT_MEASURED, name)
    if info and info.kind == "script":
        script: Line = [(f"  {info.model}", "plain raised")] if info.model != file else []
        short: Line = [("  CUDA modelled on this CPU", "wait raised")]
        long: Line = [*short, (": the order and the waits are CUDA's, the durations are not", "dim raised")]
        medium: Line = [*short, (", with its own durations", "dim raised")]
        both = name + script
        return first_that_fits(
            width, brand + both + long, both + long, name + long, both + medium, name + medium, name + short
        )
    if info and info.kind == "profile":
        gpu: Line = [(f"  {info.machine}", "plain raised")]
        tool: Line = [(f"  recorded by {info.software}", "dim raised")]
        return first_that_fits(
            width, brand + name + gpu + tool, brand + name + gpu, name + gpu, brand + name, name
        )
    if not (info and switched):
        return brand + name
    model: Line = [
        ("  " + info.model.rstrip("/").rpartition("/")[2], "plain raised" if name else "strong raised")
    ]
    device: Line = [("  " + switched.device, "plain raised")]
    # The weights come first, since the end of the line may be cut off.
    values = dict(sorted(switched.switches.items(), key=lambda each: each[0] != "weights"))
    chosen: Line = [(f"  {flags(values, info.device)}".rstrip(), "wait raised")]
    machine: Line = [] if scene.is_live else [(f"  recorded on {info.machine}", "dim raised")]
    if info.predicted_for:
        device, machine = [], _NOT_MEASURED
    return first_that_fits(
        width,
        brand + name + model + device + chosen + machine,
        brand + name + model + device + chosen,
        brand + name + device + chosen,
        name + device + chosen,
    )


def _state(scene: Scene) -> str:
    if not scene.recording.steps:
        return "failed" if scene.recording.failure else "starting"
    speed = _speed(scene.playback)
    if scene.is_live and scene.recording.failure:
        return f"✗ {'killed' if scene.is_live_script else 'no engine'}, {speed}"
    if scene.loading:
        return f"reading {scene.loaded:.0%}, {speed}"
    if scene.is_done:
        return f"■ done, {speed}"
    return f"‖ paused, {speed}" if scene.playback.is_paused else f"▶ {speed:>8}"


def _speed(playback: Playback) -> str:
    if playback.pace == BY_OPERATION:
        return "op by op"
    slowdown = float(f"{1 / playback.rate:.2g}")
    return f"1/{slowdown:,.1f}".removesuffix(".0") if slowdown > 1 else "1× real time"
