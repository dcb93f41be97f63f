"""Two runs on one time scale, with their texts, their figures and the switches that differ."""

from collections.abc import Hashable

from streamscope.common.switches import flag
from streamscope.common.units import counted, duration
from streamscope.tracing.analysis.breakdown import Breakdown
from streamscope.tracing.analysis.moment import Moment
from streamscope.tracing.analysis.runs import Run, run_of, runs
from streamscope.tracing.analysis.verdict import verdict
from streamscope.visualizer.drawing.lines import Line, Style, fit, meter
from streamscope.visualizer.drawing.picture import Picture, Zone, beside, boxed, stacked
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import timeline
from streamscope.visualizer.views.axis import Axis
from streamscope.visualizer.views.text import token_style

_TOKENS_AVERAGED = 6
_TOKENS_ACROSS = 2
_HOW_LIVE = (
    "There is only one run so far. Flip a switch with s, or run the prompt again with g, and come back."
)
_HOW = "This recording holds only one run. To compare two files: streamscope replay FILE FILE"


def pair(scene: Scene) -> tuple[Run, Run] | None:
    """The run at the playhead, and that of the other file, or else its neighbour in this one."""
    if not (moment := scene.playback.moment):
        return None
    ours = run_of(moment.step)
    if scene.other:
        return (ours, run_of(theirs.step)) if (theirs := scene.other.playback.moment) else None
    every = runs(scene.recording)
    i = max(1, every.index(ours))
    return (every[i - 1], every[i]) if len(every) > 1 else None


def compared_step(scene: Scene, both: tuple[Run, Run]) -> int:
    """How far into each run the timelines start. At first, at the prompts if those took longest."""
    if scene.compared_step is not None:
        return max(0, min(scene.compared_step, min(len(run.numbers) for run in both) - 1))
    is_mostly_prompt = all(
        run[0].n_prompt_tokens and run.after_prompt.duration < run.duration / 3 for run in both
    )
    return 0 if is_mostly_prompt else max(0, min(4, *(len(run.numbers) - 1 - _TOKENS_ACROSS for run in both)))


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    if not (both := pair(scene)):
        how = _HOW_LIVE if scene.is_live else _HOW
        return boxed(wrapped([(how, "plain")], width - 4), width, height, "Compare")
    offset = compared_step(scene, both)
    key = (offset, scene.compared_zoom, width, height, _extent(both))
    return scene.remember("compare", key, lambda: _draw(scene, both, offset, width, height))


def _extent(both: tuple[Run, Run]) -> Hashable:
    """It changes whenever either run does."""
    return tuple((run.numbers, run[-1].end) for run in both)


def _draw(scene: Scene, both: tuple[Run, Run], offset: int, width: int, height: int) -> Picture:
    def averages() -> list[Breakdown]:
        return [run.peers_of(run[offset], _TOKENS_AVERAGED).breakdown() for run in both]

    breakdowns = scene.remember("compared", (offset, _extent(both)), averages)
    deepest = max(b.max_depth for b in breakdowns)
    is_prompt = any(run[offset].n_prompt_tokens for run in both)
    last = offset if is_prompt else offset + _TOKENS_ACROSS - 1
    span = max(run[last].end - run[offset].begin for run in both)
    span = max(1000, round(span / scene.compared_zoom))

    lanes = max(6, min(16, (height - 10) // 2 - height // 12))
    rest, half = height - 2 * lanes, min(76, width // 2)
    timelines, texts = [], []
    for i, letter in enumerate("AB"):
        run, other = both[i], both[1 - i]
        timelines.append(_timeline(_title(letter, run, other), run, offset, span, deepest, width, lanes))
        texts.append(_text(letter, run, other, breakdowns[i], width - half, (rest + i) // 2))
    return stacked(*timelines, beside(_figures(breakdowns, half, rest, is_prompt), stacked(*texts)))


def _setting(run: Run) -> list[str]:
    """All that could make it differ from another."""
    recording = run.recording
    setting = [flag(name, value) for name, value in run[0].switches.items()]
    if switched := recording.switches.latest(run[0].begin):
        setting.append(switched.device)
    if any(info.is_learners for info in recording.table):
        setting.append("your kernel")
    if info := recording.info:
        setting += [info.model, info.dtype, info.machine]
    return setting


def _title(letter: str, run: Run, other: Run) -> Line:
    ours, theirs = _setting(run), _setting(other)
    badge = (f" {letter} ", "brand bar bold")
    if differing := [each for each in ours if each not in theirs]:
        return [badge, (" " + "  ".join(differing), "wait bold")]
    return [badge, (" the same switches" if ours == theirs else " without that", "dim")]


def _timeline(
    title: Line, run: Run, offset: int, span: int, deepest: int, width: int, height: int
) -> Picture:
    begin = run[offset].begin
    axis = Axis(begin, begin + span, width - 4 - timeline.LABEL_WIDTH)
    n_own = axis.column(run[-1].end) + 1  # what follows belongs to another run
    *rows, (_, ticks) = timeline.rows_of(run.recording, axis, height - 2, deepest)
    lines = [*(timeline.lane(label, cells[:n_own]) for label, cells in rows), timeline.lane("", ticks)]
    zone = Zone(0, 0, width - 4, height - 2, wheel="app.vertical({by})")
    return boxed(lines, width, height, title, f"from token {run[offset].number + 1}", zones=[zone])


def _figures(both: list[Breakdown], width: int, height: int, is_prompt: bool) -> Picture:
    name_width, bar_width = min(22, width - 29), (width - 55) // 2

    def row(name: str, values: list[float], form: str = "") -> Line:
        a, b = (format(value, form) if form else duration(value) for value in values)
        ratio = f"{values[1] / values[0]:.2f}×" if values[0] and 0.01 <= values[1] / values[0] < 100 else ""
        line: Line = [(fit(name, name_width), "dim"), (f"{a:>9}{b:>9}", "strong"), (f"{ratio:>7}", "brand")]
        if bar_width > 4:
            for value in values:
                line += [("  ", "plain"), *meter(value / max(*values, 1e-9), bar_width, "brand")]
        return line

    def phase(*names: str) -> list[float]:
        return [sum(b.phases.get(name, 0) for name in names) / b.n_steps for b in both]

    bad_reads = [1 - b.reads.get("fresh", 0) / sum(b.reads.values()) if b.reads else 0 for b in both]
    heading = f"{'A':>9}{'B':>9}{'B/A':>7}" + (f"  {'A':<{bar_width}}  B" if bar_width > 4 else "")
    lines = [
        [(" " * name_width, "dim"), (heading, "brand bold")],
        row("tokens/s", [b.tokens_per_s for b in both], ",.1f"),
        row("in decode", [b.in_decode / b.n_steps for b in both]),
        row("blocked", phase("wait", "copy")),
        row("busy", [b.share(b.busy) for b in both], ".0%"),
        row("launches", [b.n_launches / b.n_steps for b in both], ",.0f"),
        row("max queue", [b.max_depth for b in both], ",.0f"),
        row("bad reads", bad_reads, ".0%"),
        row("GB/s", [b.bandwidth for b in both], ",.1f"),
        row("idle", [(b.duration - b.busy) / b.n_steps for b in both]),
        row("queue delay", [max(0, b.delay) / max(1, b.n_started) for b in both]),
        row("sampling", phase("sample")),
    ]
    note = "the prompt" if is_prompt else f"mean of {counted(min(b.n_steps for b in both), 'token')}"
    return boxed(lines, width, height, "Figures", note)


def _text(letter: str, run: Run, other: Run, b: Breakdown, width: int, height: int) -> Picture:
    tokens, is_comparable = run.tokens, run[0].position == other[0].position
    pairs = enumerate(zip(tokens, other.tokens, strict=False))
    fork = next((i for i, (ours, theirs) in pairs if ours.id != theirs.id), None) if is_comparable else None
    note = "the same" if fork is None else f"differs from token {fork + 1}"
    first = 0
    if fork is not None and fork > width * (height - 2) // 8:  # or it would be out of sight
        first = max(0, fork - width // 8)
    line: Line = []
    for i, token in enumerate(tokens[first : first + width * height // 3], first):
        style: Style = "plain" if fork is None or i < fork else "wait"
        line.append((token.text.replace("\n", "\\n"), token_style(run.recording, token, style)))
    lines, info = wrapped(line, width - 4), run.recording.info
    conclusion = wrapped([(verdict(b, info), "dim")], width - 4) if info else []
    if height - 2 >= len(conclusion) + 2:
        lines = [*(lines + [[]] * height)[: height - 2 - len(conclusion)], *conclusion]
    return boxed(lines, width, height, f"Text of {letter}", note if is_comparable else "")
