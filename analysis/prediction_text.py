"""The prediction that ends a script's summary. A time that depends on the host's speed is a range."""

from collections.abc import Iterable

from streamscope.analysis.breakdown import WORKING
from streamscope.analysis.gains import Gains, gains_of
from streamscope.analysis.overall import Figures
from streamscope.analysis.prediction import predicted
from streamscope.analysis.script_text import PLACE, Prediction
from streamscope.analysis.steady import Steady, steady
from streamscope.analysis.verdict import BUSY_ENOUGH, verdict
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import NOT_FUSED, SLEEP, WAIT_FOR_THREAD

DEFAULT_CARD = "h100"
_WORTH_RANKING = 0.05  # of a step. Below it, chance would decide the order of the waits
_ALIKE = 1.1  # two times that differ by less are given as one
_HOLD_UPS = {
    "DataLoader": "with its DataLoader",
    SLEEP: "by sleeping",
    WAIT_FOR_THREAD: "by waiting for a thread",
}


def with_prediction(report: Figures, recording: Recording, card: str | None) -> Figures:
    """For a script's summary. If there can be none, only a user who named the card is told why."""
    try:
        result = predicted(recording, card or DEFAULT_CARD)
    except ValueError as error:
        return report | {"prediction": Prediction(f"There is {error}" if card else "")}
    steps, loop = steady(result), report["loop"]
    if not (result.info and any(step.ops for step in steps.steps)):
        return report
    hosts = [gains_of(steps), *(Gains(steps, factor) for factor in result.info.host_range)]
    busy = min(steps.total.busy / steps.total.n_steps, hosts[0].step)  # they are means of different steps
    shares = sorted(min(1, busy / max(1, each.step)) for each in hosts)
    share = " to ".join(
        {f"{each:.0%}" if each > 0.005 else "under 1%": 0 for each in (shares[0], shares[-1])}
    )
    prediction = Prediction(
        f"This is predicted for the {result.info.machine}, and holds for the sizes that ran.",
        f"{'A step' if loop['steps'] else 'The whole script'} takes {_range(each.step for each in hosts)}.",
        [each for each in result.notes if each.startswith(NOT_FUSED) or each not in recording.notes],
        f"The GPU is busy for {_range([busy])} of that ({share}). {_limit(steps)}",
    )
    return report | {"prediction": prediction if hosts[0].why_none else _with_gains(prediction, hosts, loop)}


def _with_gains(prediction: Prediction, hosts: list[Gains], loop: Figures) -> Prediction:
    """The first host is the likeliest."""
    worths, in_loop = hosts[0].of_waits, set(map(PLACE, loop["waits"]))
    places = sorted(filter(in_loop.__contains__, worths), key=lambda place: -worths[place])
    lines, words, others = [place.where for place in places], [], []
    for place in places:
        name = place.where if place.where and lines.count(place.where) == 1 else place.library
        name = name or f"{place.where or ''} ({place.call})".lstrip()
        words.append(f"{_range(each.of_waits.get(place, 0) for each in hosts)} at {name}")
    if len(words) > 1 and all(each.startswith("nothing") for each in words):
        words, others = [], ["Removing only one of the waits gains nothing."]
    if len(in_loop) > 1:
        others.append(f"Removing all waits: {_range(each.of_all_waits or 0 for each in hosts)}.")
    if hosts[0].of_graph and loop["steps"]:
        others.append(f"CUDA graphs gain at most {_range(each.of_graph or 0 for each in hosts)}.")
    first = [place for place in places if worths[place] > _WORTH_RANKING * hosts[0].step]
    return prediction._replace(worths=words, other_gains=" ".join(others), first=first)


def _limit(steps: Steady) -> str:
    (limited_by, sentence), idle = verdict(steps, "it"), steps.total.idle
    if limited_by == "unclear":
        reason = sentence.partition("It is close")[2]
        return f"What limits it is unclear{reason or '.'}"
    if limited_by == "host":
        times = {
            words: sum(time for (call, _), time in steps.total.idle_in.items() if name in call)
            for name, words in _HOLD_UPS.items()
        }
        times["with its own work"] = idle.get(WORKING, 0) - sum(times.values())
        times["by launching slowly"] = sum(idle.values()) - sum(times.values())
        return f"The host limits it, {max(times, key=times.__getitem__)}."
    if limited_by == "waits":
        return "Waiting limits it."
    has_gaps = steps.total.share(steps.total.busy) < BUSY_ENOUGH
    return f"The GPU limits it{', with the gaps between its kernels' if has_gaps else ''}."


def _range(times: Iterable[float]) -> str:
    """With two digits, as in "0.85 to 2.5 ms"."""
    least, *_, most = sorted(2 * [round(float(f"{each:.2g}"), -3) for each in times])
    unit, scale = ("s", 1e9) if most >= 1e9 else ("ms", 1e6) if most >= 1e5 else ("µs", 1e3)
    first = f"{round(least / scale, 2):g} to " if most > _ALIKE * least else ""
    return f"{first}{most / scale:g} {unit}" if most else "nothing"
