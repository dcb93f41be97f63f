"""The prediction that ends a script's summary. A time that depends on the host's speed is a range."""

from collections.abc import Iterable

from streamscope.analysis.breakdown import WORKING
from streamscope.analysis.gains import Gains, gains_of
from streamscope.analysis.overall import Figures
from streamscope.analysis.prediction import predicted
from streamscope.analysis.script_text import Prediction
from streamscope.analysis.steady import Steady, steady
from streamscope.analysis.verdict import verdict
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import NOT_FUSED

DEFAULT_CARD = "h100"
_ALIKE = 1.1  # two times that differ by less are given as one


def with_prediction(report: Figures, recording: Recording, card: str | None) -> Figures:
    """For a script's summary. If there can be none, only a user who named the card is told why."""
    try:
        result = predicted(recording, card or DEFAULT_CARD)
    except ValueError as error:
        return report | {"prediction": Prediction(f"There is {error}" if card else "")}
    steps, has_loop = steady(result), report["loop"]["steps"]
    assert result.info
    heading = f"This is predicted for the {result.info.machine}, and holds for the sizes that ran."
    if not any(step.ops for step in steps.steps):
        return report
    hosts = [gains_of(steps), *(Gains(steps, factor) for factor in result.info.host_range)]
    subject, busy = "A step" if has_loop else "The whole script", steps.total.busy / steps.total.n_steps
    shares = sorted(min(1, busy / max(1, each.step)) for each in hosts)
    share = " to ".join(
        dict.fromkeys(f"{each:.0%}" if each > 0.005 else "under 1%" for each in (shares[0], shares[-1]))
    )
    prediction = Prediction(
        heading=heading,
        step=f"{subject} takes {_range(each.step for each in hosts)}.",
        verdict=f"The GPU is busy for {_range([busy])} of that ({share}). {_limit(steps)}",
        notes=[each for each in result.notes if each.startswith(NOT_FUSED) or each not in recording.notes],
    )
    if not hosts[0].why_none:
        worths = {place: [each.of_waits.get(place, 0) for each in hosts] for place in hosts[0].of_waits}
        ranked = sorted(worths, key=lambda place: (-worths[place][0], -max(worths[place])))
        prediction.worths.update((place, _range(worths[place])) for place in ranked)
        prediction.without_waits = _range(each.of_all_waits or 0 for each in hosts)
        prediction.as_graph = _range(each.of_graph or 0 for each in hosts) if has_loop else ""
    return report | {"prediction": prediction}


def _limit(steps: Steady) -> str:
    (limited_by, sentence), idle = verdict(steps, "it"), steps.total.idle
    if limited_by == "unclear":
        reason = sentence.partition("It is close")[2]
        return f"What limits it is unclear{reason or '.'}"
    if limited_by == "host":
        loading = sum(time for (name, _), time in steps.total.idle_in.items() if "DataLoader" in name)
        times = {"with its DataLoader": loading, "with its own work": idle.get(WORKING, 0) - loading}
        times["by launching slowly"] = sum(idle.values()) - sum(times.values())
        return f"The host limits it, {max(times, key=times.__getitem__)}."
    return "The GPU limits it." if limited_by == "device" else "Waiting limits it."


def _range(times: Iterable[float]) -> str:
    """With two digits, as in "0.85 to 2.5 ms". It is empty if all are 0."""
    least, *_, most = sorted(2 * [float(f"{each:.2g}") for each in times])
    unit, scale = ("s", 1e9) if most >= 1e9 else ("ms", 1e6) if most >= 1e5 else ("µs", 1e3)
    first = f"{round(least / scale, 2):g} to " if most > _ALIKE * least else ""
    return f"{first}{most / scale:g} {unit}" if most else ""
