"""Each kernel by its FLOP per byte and its speed, under the two limits of the device."""

import math

from streamscope.analysis.moment import Moment
from streamscope.analysis.roofline import Point, Roofs, points_of, roofs_of
from streamscope.analysis.runs import Run
from streamscope.analysis.steps import step
from streamscope.visualizer.drawing.lines import Line, Style, first_label_that_fits, fit, merged
from streamscope.visualizer.drawing.picture import Picture, boxed, stacked
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.pages.compare import loop_at
from streamscope.visualizer.scene import HIDDEN, Scene
from streamscope.visualizer.views.axis import Cells

_MOST_STEPS, _MOST_OPERATIONS = 10, 10_000
_SCALE_WIDTH, _LONGEST_LABEL = 6, 22
_MARKS = {False: "●", True: "○"}  # by whether it is of the prompt
_NOTHING = "No kernel here has known FLOP. A profile needs record_shapes=True, and an old recording has none."


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    """Of the steps around the playhead, and of the prompt that they answer."""
    run = loop_at(moment.step)
    n_steps = max(1, min(_MOST_STEPS, _MOST_OPERATIONS // (len(run[1].ops) + 1)))
    near = run.after_prompt.around(moment.step.number, n_steps)
    key = (near.numbers, width, height, scene.recording.version)
    return scene.remember("roofline", key, lambda: _draw(scene, run, near.numbers, width, height))


def _draw(scene: Scene, run: Run, numbers: range, width: int, height: int) -> Picture:
    recording, word = scene.recording, scene.recording.step_word
    # A script's prompt is in its set-up, where we know it only by its products.
    first = run[0] if recording.passes else step(recording, recording.first_step)
    is_set_up = first.is_partial and any(op.info.family == "product" for op in first.ops)
    prompt = [first] if first.n_prompt_tokens > 1 or is_set_up else []
    others = [step(recording, number) for number in numbers if not (prompt and number == first.number)]
    if not (points := points_of(prompt, others)):
        return boxed(wrapped([(_NOTHING, "plain")], width - 4), width, height, "Roofline")
    roofs = roofs_of(recording, points)
    legend = f"● {word}s {numbers.start + 1} to {numbers.stop}" if others[1:] else f"● {word} {numbers.stop}"
    legend = (legend if others else "") + (f"  ○ the {'set-up' if is_set_up else 'prompt'}" if prompt else "")
    about = wrapped(_about(roofs, points), width - 4)
    n_listed = min(len(points), (height - 12) // 3)
    rows = height - n_listed - 2
    chart = _chart(points, roofs, width - 4, rows - 2 - len(about))
    table = [_row(each, roofs, width - 4, scene.hides_verdicts) for each in points[:n_listed]]
    unknown = 1 - sum(each.share for each in points if not each.is_prompt)
    left_out = f"{unknown:.0%} is in kernels with no known FLOP" if 0.05 < unknown < 1 else ""
    return stacked(
        boxed(chart + about, width, rows, "Roofline: FLOP/s by FLOP per byte", legend),
        boxed(table, width, n_listed + 2, "Kernels, by their share of the time", left_out),
    )


def _short(value: float) -> str:
    """As in 3.35 T."""
    thousands = max(0, min(5, int(math.log10(1.0005 * value) // 3)))
    return f"{value / 1000**thousands:.3g} {' kMGTP'[thousands]}".rstrip()


def _about(roofs: Roofs, points: list[Point]) -> Line:
    """Where each roof comes from."""
    slope, peak = f"{_short(roofs.bandwidth)}B/s", max(roofs.peaks.values())
    if roofs.knows_peaks:
        slope += ", as published."
        roof = ", ".join(f"{_short(each)}FLOP/s in {dtype}" for dtype, each in roofs.peaks.items()) + "."
    else:
        slope += ", from a plain read." if roofs.knows_bandwidth else ", the best kernel's."
        roof = f"{_short(peak)}FLOP/s, the fastest kernel's. The real peak was not measured."
    if any(each.speed > 1.1 * roofs.over(each) for each in points):
        roof += " A cache can lift a kernel over the slope."
    return [("Slope: ", "strong"), (slope, "dim"), (" Roof: ", "strong"), (roof, "dim")]


def _row(point: Point, roofs: Roofs, width: int, hides_verdicts: bool) -> Line:
    is_on_slope = roofs.is_memory_bound(point)
    is_known = roofs.knows_bandwidth if is_on_slope else roofs.knows_peaks
    what = ("slope" if is_on_slope else "roof") if is_known else "best"
    limit = f"{point.speed / roofs.over(point):4.0%} of the {what}"
    figures = f"{point.share:5.0%}{point.intensity:8,.1f} FLOP/B{_short(point.speed):>8}FLOP/s  "
    name = fit(f"{_MARKS[point.is_prompt]} {point.name}", max(14, min(48, width - 53)))
    return [(name, point.family), (figures, "plain"), (HIDDEN if hides_verdicts else limit, "dim")]


def _chart(points: list[Point], roofs: Roofs, width: int, height: int) -> list[Line]:
    """Both scales are logarithmic, so the limit of the memory is a straight line."""
    n_columns, n_rows, peak = width - _SCALE_WIDTH, height - 1, max(roofs.peaks.values())
    across = [math.log10(each) for each in (peak / roofs.bandwidth, *(each.intensity for each in points))]
    left, right = min(across) - 0.2, max(across) + 0.8
    top, bottom = math.log10(peak), math.log10(min(peak / 100, *(each.speed for each in points)))

    def column(intensity: float) -> int:
        return int((math.log10(intensity) - left) / (right - left) * n_columns)

    def row(speed: float) -> float:
        return 0.5 + (top - math.log10(speed)) / (top - bottom) * (n_rows - 1)

    grid: list[Cells] = [[(" ", "plain")] * n_columns for _ in range(height)]

    def write(x: int, y: int, text: str, style: Style) -> bool:
        """Only where there is room. A name may hide a part of the flat roof."""
        cells = grid[y][x : x + len(text)] if x >= 0 else []
        if is_free := sum(each == (" ", "plain") or (y, each[1]) == (0, "wait") for each in cells) == len(
            text
        ):
            grid[y][x : x + len(text)] = [(letter, style) for letter in text]
        return is_free

    for x in range(n_columns):
        slope = roofs.bandwidth * 10 ** (left + (x + 0.5) / n_columns * (right - left))
        for flat in sorted(roofs.peaks.values()):
            y, is_known = row(min(slope, flat)), roofs.knows_bandwidth if slope < flat else roofs.knows_peaks
            write(x, int(min(y, n_rows)), ("▔─▁"[int(y % 1 * 3)] if is_known else "·") * (y < n_rows), "wait")
    places = [(column(each.intensity), int(row(each.speed)), each) for each in points]
    for x, y, point in reversed(places):  # the largest end up on top
        grid[y][x] = _MARKS[point.is_prompt], f"{point.family} bold"
    for x, y, point in places:
        if label := first_label_that_fits(_LONGEST_LABEL, fit(point.name, _LONGEST_LABEL).rstrip()):
            any(write(at, y, f" {label} ", point.family) for at in (x + 1, x - len(label) - 2))
    for power in range(math.ceil(left), math.ceil(right)):
        write(column(10**power), n_rows, f"╵{10**power:,g}", "dim")
    scale = {int(row(10**n)): _short(10**n) for n in range(math.ceil(bottom), math.floor(top) + 1)}
    return [[(f"{scale.get(y, ''):>5} ", "dim"), *merged(cells)] for y, cells in enumerate(grid)]
