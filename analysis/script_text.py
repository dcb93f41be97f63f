"""The one screen that ends a script's run with no GPU. Its only times are predicted ones."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from streamscope.analysis.causes import NOT_THE_PROGRAMS, WEIGHTS
from streamscope.analysis.overall import Figures
from streamscope.analysis.waits import WaitPlace
from streamscope.common.text import one_line
from streamscope.common.units import counted

WIDTH, _HEIGHT = 80, 24
_LEAST_FOR_WAITS, _LEAST_WORTHS = 4, 2  # lines, however many the races take
MOST_OF_A_LIST, _LONGEST_ITEM = 8, 12  # lines, of races or of notes
_SEE_REPORT = "see `streamscope report` of a run with --trace"
PLACE = itemgetter("call", "where", "library", "cause")  # a wait's figures as a `WaitPlace`


class Prediction(NamedTuple):
    """In words, from `prediction_text.py`."""

    heading: str = ""
    step: str = ""
    notes: Sequence[str] = ()
    verdict: str = ""
    worths: Sequence[str] = ()  # of each wait, from the largest
    other_gains: str = ""
    first: Sequence[WaitPlace] = ()  # the waits that are worth enough to be listed first


def wrapped(text: str, label: str = "", most_lines: int | None = None) -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, label, " " * len(label), max_lines=most_lines, placeholder=" …")
    wrapper.break_long_words = wrapper.break_on_hyphens = False  # a path stays whole
    return wrapper.wrap(one_line(text))


def script_summary(report: Figures, findings: list[str], *, hides_verdicts: bool) -> list[str]:
    loop, prediction = report["loop"], report.get("prediction", Prediction())
    if hides_verdicts:
        prediction = Prediction(prediction.heading, prediction.step, prediction.notes)
    places, first = [each for each in loop["waits"] if not each["is_ok"]], prediction.first
    places.sort(key=lambda each: first.index(PLACE(each)) if PLACE(each) in first else len(first))
    top = [*findings, "", *wrapped(_headline(report["run"]["model"], loop))]
    notes = [each for each in report["overall"]["notes"] if each not in prediction.notes]
    middle = [*_other_waits(report), *listed("", notes, MOST_OF_A_LIST)]
    for n_shown in range(min(max(1, len(loop["waits"])), _HEIGHT), 0, -1):
        waits = [*_waits(places, n_shown, loop["steps"], hides_verdicts)]
        lines = [*top, *waits, *middle, *_predicted(prediction, max(n_shown, _LEAST_WORTHS))]
        if len(lines) <= _HEIGHT or len(waits) <= _LEAST_FOR_WAITS:
            break
    return lines


def _predicted(prediction: Prediction, n_waits: int) -> Iterator[str]:
    yield from ["", *wrapped(prediction.heading)] if prediction.heading else []
    yield from wrapped(f"{prediction.step} {prediction.verdict}")
    if worths := ", ".join(prediction.worths[:n_waits]):
        rest = ", and no more at the others" if prediction.worths[n_waits:] else ""
        yield from wrapped(f"Removing a wait gains at most: {worths}{rest}.")
    for text in (prediction.other_gains, *prediction.notes):
        yield from wrapped(text)


def race_check(report: Figures, most: int | None = None) -> Iterator[str]:
    overall = report["overall"]
    if report["run"] and report["run"]["kind"] == "script" and not (overall["races"] or overall["unchecked"]):
        yield "No race was found."
    for noun in ("race", "warning"):
        found = overall[f"{noun}s"]
        yield from listed(counted(len(found), noun), [each["message"] for each in found], most)
    yield from listed("The check for races was incomplete", overall["unchecked"], most)


def listed(heading: str, items: list[str], most: int | None = None) -> list[str]:
    """No further item begins after `most` lines."""
    lines = [heading] if heading and items else []
    for i, each in enumerate(items):
        if most and len(lines) > most:
            return [*lines, f"  And {len(items) - i:,} more: {_SEE_REPORT}."]
        lines += wrapped(each, "  - " if heading else "", most and _LONGEST_ITEM)
    return lines


def _headline(name: str, loop: Figures) -> str:
    waits = counted(loop["max_waits"], "wait") if loop["max_waits"] else "no wait"
    if not loop["steps"]:
        return f"{name} has {waits}. No loop was found in it."
    if any(w["count"] < w["most"] * loop["steps"] for w in loop["waits"] if not w["is_ok"]):
        waits = f"up to {waits}"
    return f"{name} has {waits} in a step ({counted(loop['steps'], 'steady step')})."


def _waits(places: list[Figures], n_shown: int, n_steps: int, hides_verdicts: bool) -> Iterator[str]:
    """Lines that have the same cause and remedy share them."""
    groups = defaultdict[tuple[str, str], list[Figures]](list)
    for place in places[:n_shown]:
        groups[("", "") if hides_verdicts else (place["cause"], place["remedy"] or "")].append(place)
    where = None  # several waits of one line share its text
    for (cause, remedy), group in groups.items():
        for place in group:
            source = one_line(f"{place['where']}  {place['text']}")
            line, often = source, _how_often(place, n_steps)
            is_new, where = bool(place["text"]) and place["where"] != where, place["where"]
            if place["library"] or not is_new or len(source) + len(often) + 2 > WIDTH:
                yield from [source if len(source) <= WIDTH else f"{source[: WIDTH - 1]}…"] if is_new else []
                line = "  " + one_line(" in ".join(filter(None, [place["call"], place["library"]])))
            yield f"{line:<{WIDTH - len(often) - 2}}  {often}"
        yield from [*wrapped(cause, "    why: "), *wrapped(remedy, "    fix: ")]
    if len(places) > n_shown:
        yield f"And {len(places) - n_shown:,} more: {_SEE_REPORT}."


def _how_often(place: Figures, n_steps: int) -> str:
    most = {1: "once", 2: "twice"}.get(place["most"], f"{place['most']:,} times")
    most = most if place["count"] == place["most"] * place["steps"] else f"up to {most}"
    if place["steps"] < n_steps:
        return f"{most} in {place['steps']:,} of {n_steps:,} steps"
    return f"{most} a step" if n_steps else most


def _other_waits(report: Figures) -> Iterator[str]:
    """One line for those that are marked, and one for all that the steady steps do not have."""
    loop = report["loop"]["waits"]
    in_loop, marked = set(map(PLACE, loop)), [each for each in loop if each["is_ok"]]
    own = [each for each in report["overall"]["waits"] if each["cause"] not in NOT_THE_PROGRAMS]
    rest = [each for each in own if PLACE(each) not in in_loop]
    yield ""
    for title, waits in (("Marked as ok", marked), ("Set-up, saving and the rest", rest)):
        waits.sort(key=lambda each: (each["cause"] == WEIGHTS, -each["count"], each["where"] or ""))
        if lines := ", ".join(dict.fromkeys(each["where"] or each["call"] for each in waits)):
            total = counted(sum(each["count"] for each in waits), "wait")
            yield from wrapped(f"{title}: {total}, at {lines}", most_lines=1)
