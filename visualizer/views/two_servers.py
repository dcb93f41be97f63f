"""Two runs of a server side by side: what their clients felt, and each request's lane on one time scale."""

from streamscope.analysis.requests import ServingFigures, serving_figures
from streamscope.analysis.runs import Run
from streamscope.common.units import duration
from streamscope.visualizer.drawing.lines import Line, fit
from streamscope.visualizer.drawing.picture import Picture, as_predicted, beside, boxed, stacked
from streamscope.visualizer.views.requests import cells_of

_WIDTH_OF_FIGURES = 42


def draw(both: tuple[Run, Run], width: int, height: int) -> Picture:
    rest, span = width - _WIDTH_OF_FIGURES, max(run.duration for run in both)
    if rest >= 2 * 19 and height < 20:  # rows are what is short
        lanes = beside(*(_lanes("AB"[i], both[i], span, (rest + i) // 2, height) for i in (0, 1)))
    else:
        lanes = stacked(*(_lanes("AB"[i], both[i], span, rest, (height + i) // 2) for i in (0, 1)))
    return beside(_figures(both, height), lanes)


def _figures(both: tuple[Run, Run], height: int) -> Picture:
    a, b = (_column(serving_figures(run.recording, run[0].begin, run[-1].end)) for run in both)
    lines: list[Line] = [[(f"{'A':>29}{'B':>9}", "brand bold")]]
    lines += [[(fit(name, 20), "dim"), (f"{a[name]:>9}{b[name]:>9}", "strong")] for name in a]
    predicted = [letter for letter, run in zip("AB", both, strict=True) if run.recording.predicted_for]
    footer: Line = [(f"{predicted[0]} is predicted", "predicted")] if len(predicted) == 1 else []
    return boxed(lines, _WIDTH_OF_FIGURES, height, "Figures", "times are medians", footer)


def _column(served: ServingFigures) -> dict[str, str]:
    def time(nanoseconds: int | None) -> str:
        return "" if nanoseconds is None else duration(nanoseconds)

    return {
        "answer tokens/s": f"{served.tok_s:,.0f}",
        "first token": time(served.first_token_ns),
        "between tokens": time(served.between_tokens_ns),
        "  at worst": time(served.longest_between_tokens_ns),
        "requests in a step": f"{served.mean_batch:.1f}",
        "cached tokens": f"{served.cached_tokens:,}",
        "preemptions": f"{served.preemptions:,}",
        "requests": f"{served.requests:,}",
    }


def _lanes(letter: str, run: Run, span: int, width: int, height: int) -> Picture:
    begin, end, n_cells = run[0].begin, run[-1].end, max(1, width - 7)
    times = [time for i in range(n_cells) if (time := begin + (2 * i + 1) * span // (2 * n_cells)) < end]
    logs = run.recording.requests.between(begin, end - 1)
    # By number, so that the same request has the same name in both runs.
    lines = [[(f"{n:<3}", "dim"), *cells_of(log, times)] for n, log in enumerate(logs[: height - 2], 1)]
    drawn = boxed(lines, width, height, f"Run {letter}", duration(run.duration))
    return as_predicted(drawn) if run.recording.predicted_for else drawn
