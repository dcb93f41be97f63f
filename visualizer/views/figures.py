"""The comparison's table: two runs' figures for one step, with a ratio only where it is more than noise."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from streamscope.analysis.breakdown import Breakdown
from streamscope.analysis.intervals import at_most
from streamscope.analysis.steady import Steady
from streamscope.common.units import counted, duration
from streamscope.visualizer.drawing.lines import Line, fit, meter
from streamscope.visualizer.drawing.picture import Picture, boxed

# A machine's speed drifts, and a few steps do not show how far. From so few, we believe only a large ratio.
_FEWEST_STEPS, _ENOUGH_STEPS, _LARGE_RATIO = 4, 12, 1.5
_ONE_OUTLIER_IN = 7  # steps. The rest must keep to their side


class _Row(NamedTuple):
    name: str
    values: list[float]
    form: str = ""  # a time has none
    is_real: bool | None = True  # whether they differ by more than noise. A count always does
    marks: tuple[str, ...] = ("", "")


def draw(both: list[Steady], width: int, height: int) -> Picture:
    if not all(each.steps for each in both):
        return boxed([[("No step is complete yet.", "dim")]], width, height, "Figures")
    name_width, bar_width = min(22, width - 29), (width - 55) // 2
    cards = [each.steps[0].recording.predicted_for for each in both]
    is_mixed = any(cards) and not all(cards)  # a ratio of a prediction and a measurement would be neither
    heading = f"{'A':>9}{'B':>9}{'' if is_mixed else 'B/A':>7}" + (
        f"  {'A':<{bar_width}}  B" if bar_width > 4 else ""
    )
    lines: list[Line] = [[(" " * name_width, "dim"), (heading, "brand bold")]]
    for name, values, form, is_real, marks in _rows(both):
        a, b = map(str.__add__, marks, (format(value, form) if form else duration(value) for value in values))
        style = "brand" if is_real else "dim"
        line: Line = [(fit(name, name_width), "dim"), (f"{a:>9}{b:>9}", "strong")]
        line.append((f"{'' if is_mixed else _ratio(values[0], values[1], is_real):>7}", style))
        for value in values if bar_width > 4 else []:
            line += [("  ", "plain"), *meter(value / max(*values, 1e-9), bar_width, style)]
        lines.append(line)
    steps = counted(min(len(each.steps) for each in both), both[0].steps[0].recording.step_word)
    note = "the prompt" if any(each.total.n_prompts for each in both) else f"over {steps}"
    footer: Line = [(f"{'A' if cards[0] else 'B'} is predicted", "predicted")] if is_mixed else []
    return boxed(lines, width, height, "Figures", note, footer)


def _rows(both: list[Steady]) -> list[_Row]:
    """A step's time is the median, as in the report. The others are means, as in the verdict."""
    totals = [each.total for each in both]

    def row(name: str, figure: Callable[[Breakdown], float], form: str = "") -> _Row:
        of_steps = ([*map(figure, each.breakdowns)] for each in both)
        return _Row(name, [*map(figure, totals)], form, exceeds_spread(*of_steps))

    def phase(name: str, *phases: str) -> _Row:
        return row(name, lambda b: sum(b.phases.get(each, 0) for each in phases) / b.n_steps)

    if has_tokens := all(b.n_tokens for b in totals):
        rows = [
            row("tokens/s", lambda b: b.tokens_per_s, ",.1f"),
            row("in decode", lambda b: b.in_decode / b.n_steps),
        ]
    else:
        medians: list[float] = [each.duration for each in both]
        rows = [row("a step", lambda b: b.duration)._replace(values=medians), phase("enqueue", "enqueue")]
    bounds = tuple(at_most(b.busy_is_upper_bound) for b in totals)
    rows += [
        _Row("waits", [round(each.n_waits, 2) for each in both], ",g"),
        phase("blocked", "wait", "copy"),
        row("busy", lambda b: b.share(b.busy), ".0%")._replace(marks=bounds),
        _Row("launches", [round(b.n_launches / b.n_steps) for b in totals], ",.0f"),
    ]
    bad_reads = [1 - b.reads.get("fresh", 0) / sum(b.reads.values()) if b.reads else 0 for b in totals]
    if any(bad_reads):
        rows.append(_Row("bad reads", bad_reads, ".0%"))
    return [
        *rows,
        row("max queue", lambda b: b.max_depth, ",.0f"),
        *([row("GB/s", lambda b: b.bandwidth, ",.1f")] if has_tokens else []),
        row("idle", lambda b: (b.duration - b.busy) / b.n_steps),
        row("queue delay", lambda b: max(0, b.delay) / max(1, b.n_started)),
        phase("sampling", "sample") if has_tokens else phase("other work", "work", "sample", "other"),
    ]


def exceeds_spread(ours: list[float], theirs: list[float]) -> bool | None:
    """Whether hardly a step of either run comes even halfway to the other. None if it is too early to say."""
    if (n_steps := min(len(ours), len(theirs))) < _FEWEST_STEPS:
        return None
    low, high = sorted((sorted(ours), sorted(theirs)), key=median)
    last_low, first_high = low[-1 - len(low) // _ONE_OUTLIER_IN], high[len(high) // _ONE_OUTLIER_IN]
    if not last_low < (median(low) + median(high)) / 2 < first_high:
        return False
    return True if n_steps >= _ENOUGH_STEPS or median(high) >= _LARGE_RATIO * median(low) else None


def _ratio(a: float, b: float, is_real: bool | None) -> str:
    if a == b:
        return "same"
    if not is_real:
        return "?" if is_real is None else "noise"
    return f"{b / a:.2f}×" if a and 0.01 <= b / a < 100 else ""
