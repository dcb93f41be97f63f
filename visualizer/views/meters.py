"""The headline figures, over the last few tokens that the playhead has passed."""

from itertools import pairwise

from streamscope.analysis.intervals import at_most
from streamscope.analysis.rates import Rates, rates
from streamscope.analysis.runs import run_of
from streamscope.common.units import counted
from streamscope.visualizer.drawing.lines import LEVELS, Line, first_that_fits, meter
from streamscope.visualizer.drawing.picture import Picture, boxed
from streamscope.visualizer.scene import Scene

_TOKENS_AVERAGED = 8


def _recent(scene: Scene) -> tuple[Rates, str] | None:
    """The figures, and what they are of. Never across a change of switches, or a prompt and its answer."""
    if not (moment := scene.playback.moment):
        return None
    step = moment.step
    last = step.number if step.is_over and moment.time >= step.end - 1 else step.number - 1

    def compute() -> tuple[Rates, str] | None:
        if last < scene.recording.first_step:
            return None
        final = scene.playback.step(last)
        if final.n_prompt_tokens and final.switches.get("sync") != "never":
            return rates(final, final), "the prompt"
        start = run_of(final).after_prompt.numbers.start
        if last < start or scene.playback.step(start).n_prompt_tokens:
            return None
        first = scene.playback.step(max(last - _TOKENS_AVERAGED + 1, start))
        return rates(first, final), f"last {counted(last - first.number + 1, scene.recording.step_word)}"

    return scene.remember("rates", last, compute)


def _speed(tokens_per_s: float) -> str:
    if 0 < tokens_per_s < 1:
        return f"{tokens_per_s:.3f}"
    return f"{tokens_per_s:,.0f}" if tokens_per_s >= 100 else f"{tokens_per_s:.1f}"


def _busy(now: Rates) -> str:
    return f"{at_most(now.busy_is_upper_bound)}{now.busy:.0%}"


def _ceiling(scene: Scene) -> float:
    return (scene.recording.info and scene.recording.info.bandwidth) or 0.0


def _gb_s(bandwidth: float) -> str:
    return f"{bandwidth:,.{0 if bandwidth >= 100 else 1}f}"


def _beside(bandwidth: float, ceiling: float) -> str:
    """The ceiling is a measurement too, and caches or a quieter moment can beat it. Then it is no whole."""
    return f"of {_gb_s(ceiling)} GB/s" if bandwidth <= ceiling > 0 else "GB/s"


def as_line(scene: Scene, width: int) -> Line:
    """For a small screen."""
    if not (recent := _recent(scene)):
        return []
    now, ceiling = recent[0], _ceiling(scene)
    speed: Line = [(_speed(now.tokens_per_s), "strong"), (" tok/s  ", "dim")]
    memory: Line = [(_gb_s(now.bandwidth), "strong"), (f" {_beside(now.bandwidth, ceiling)}  ", "dim")]
    busy: Line = [(_busy(now), "strong"), (" busy", "dim")]
    launches: Line = [(f"  {now.launches:,.0f}", "strong"), (" launches", "dim")]
    return first_that_fits(width, speed + memory + busy + launches, speed + memory + busy, speed)


def draw(scene: Scene, width: int, height: int) -> Picture:
    if not (recent := _recent(scene)):
        return boxed([[("after the first token", "dim")]], width, height, "Speed")
    now, subject = recent
    ceiling, room = _ceiling(scene), width - 4 - 29

    def row(name: str, value: str, unit: str, picture: Line) -> Line:
        return [(f"{name:<9}", "dim"), (f"{value:>5}", "strong"), (f" {unit:<14}", "dim"), *picture]

    lines = [
        row("tokens", _speed(now.tokens_per_s), "a second", [(_history(scene, room), "brand")]),
        row(
            "memory",
            _gb_s(now.bandwidth),
            _beside(now.bandwidth, ceiling),
            meter(now.bandwidth / ceiling, room, "product") if ceiling else [],
        ),
        row("device", _busy(now), "busy", meter(now.busy, room, "small")),
        row("launches", f"{now.launches:,.0f}", f"for {now.operations:,.0f} operations", []),
    ]
    if height >= 9:
        lines = [lines[0], [], lines[1], [], lines[2], [], lines[3]]
    return boxed(lines, width, height, "Speed", subject)


def _history(scene: Scene, width: int) -> str:
    """The speed of each recent token, from zero up."""
    steps, n = scene.recording.steps, scene.recording.steps.count_at(scene.playback.time)
    recent = steps[max(0, n - width - 1) : n]
    speeds = [0 if a.n_prompt_tokens else 1 / max(1, b.time - a.time) for a, b in pairwise(recent)]
    fastest = max(speeds, default=0) or 1
    return "".join(LEVELS[round(7 * speed / fastest)] for speed in speeds)
