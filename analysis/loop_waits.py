"""The waits of a script's steady steps. Only their order counts, so every machine gives the same answer."""

from collections import Counter, defaultdict

from streamscope.analysis.causes import WEIGHTS
from streamscope.analysis.overall import Figures
from streamscope.analysis.steps import Step, all_steps
from streamscope.analysis.waits import Wait, WaitPlace
from streamscope.tracing.recording import Recording

_LONGEST_WARM_UP = 5  # turns. A place that waits only in these is not the loop's, if as many follow


def turns_of(recording: Recording) -> list[Step]:
    """A script with no loop has one. A last turn that was stopped early is left out."""
    turns = [step for step in all_steps(recording) if not step.is_partial]
    is_cut = len(turns) > 2 and 2 * len(turns[-1].ops) < min(len(each.ops) for each in turns[-3:-1])
    return turns[:-1] if is_cut else turns


def max_waits(recording: Recording) -> int:
    """The most in any one steady step. So a wait in every tenth step counts as one, and not as a tenth."""
    return int(loop_waits(recording)["max_waits"])


def loop_waits(recording: Recording) -> Figures:
    """The steady steps are all turns but the first. The places that wait most often come first."""
    turns, counts, latest = turns_of(recording), defaultdict[WaitPlace, Counter[int]](Counter), {}
    for i, turn in enumerate(turns):
        for wait in (Wait(recording, span) for span in turn.waits):
            if wait.is_the_loops_own:
                counts[place := wait.place][i] += 1
                latest[place] = wait
    n, places, in_steps = len(turns), [], Counter[int]()
    busiest = max(recording.threads, key=lambda thread: len(thread.launches))
    for place, by_turn in counts.items():
        repeats = len(by_turn) > max(1, n / 2) if place.reason == WEIGHTS else len(by_turn) > 1 or n <= 3
        if not repeats or max(by_turn) < min(n // 2, _LONGEST_WARM_UP):
            continue
        steady = {i: count for i, count in by_turn.items() if i or n == 1}
        if recording.threads[latest[place].span.thread] is not busiest:  # luck decides in which turn it waits
            steady = dict.fromkeys(range(min(1, n - 1), n), max(1, round(by_turn.total() / n)))
        if not (is_ok := place.where in recording.ok_places):
            in_steps.update(steady)
        counted = {"count": sum(steady.values()), "steps": len(steady), "most": max(steady.values())}
        places.append(_described(latest[place]) | counted | {"is_ok": is_ok})
    places.sort(key=lambda each: -each["count"])
    return {"steps": max(0, n - 1), "max_waits": max(in_steps.values(), default=0), "waits": places}


def _described(wait: Wait) -> Figures:
    call, where, library, reason = wait.place
    file, _, number = (where or "").rpartition(":")
    text = wait.recording.lines_of(file).get(int(number), "") if number.isdecimal() else ""
    why = {"cause": reason, "remedy": wait.cause.remedy or None}
    return {"call": call, "where": where, "library": library, "text": text.strip(), **why}
