"""A report as text: in full, and as the few lines that end a run."""

from collections.abc import Iterator

from streamscope.analysis.details_text import details, request_table, serving_lines, step_table
from streamscope.analysis.gains import shorter_by
from streamscope.analysis.overall import Figures
from streamscope.analysis.phases import PHASES
from streamscope.analysis.report import OUTSIDE_ANY_CALL
from streamscope.analysis.script_text import MOST_OF_A_LIST, listed, race_check, script_summary, wrapped
from streamscope.common.switches import flags
from streamscope.common.text import printable
from streamscope.common.units import counted, duration

_PLACES_IN_SUMMARY, _PLACES_IN_FULL, _MOST_ROWS, _MOST_STEPS = 3, 20, 12, 40
_PARTS = {  # for one token a step, for a server, and with guesses
    "prompt": ("The prompt", "A step with prompt tokens", "The prompt"),
    "decode": ("A token after the prompt", "A step of single tokens", "A step after the prompt"),
    "decode_by_kernel": ("A token that was timed kernel by kernel", *["A step that was timed by kernel"] * 2),
}


def summary(report: Figures, *, hides_verdicts: bool = False) -> str:
    """With the last switches. With hidden verdicts, it has only what a host profiler would show."""
    if report["loop"]:
        top = findings(report).splitlines()
        return printable("\n".join(script_summary(report, top, hides_verdicts=hides_verdicts)))
    last = (report["switches"] or [report])[-1]
    lines = [*_title(report), *(_switches(each, report["run"]) for each in report["switches"][-1:])]
    if last["serving"]:
        lines += serving_lines(last["serving"])
        lines += [] if hides_verdicts else [*wrapped(report["verdict"]), *_gains(report)]
    elif figures := last["decode"] or last["prompt"]:
        lines += _where_the_time_went(figures, f"a {_step_word(report)}" if last["decode"] else "the prompt")
        lines += _speculation(last)
        lines += [] if hides_verdicts else [*_what_was_queued(figures, last), *wrapped(report["verdict"])]
        lines += [] if hides_verdicts else _gains(report)
    elif hides_verdicts:
        lines += _brief_waits(report["overall"]["waits"], with_causes=False)
    else:
        lines += [*_overview(report), "", *_all_waits(report, _PLACES_IN_SUMMARY)]
    return _joined(report, *lines, *_what_went_wrong(report))


def findings(report: Figures, most: int | None = MOST_OF_A_LIST) -> str:
    """How a script's summary begins: the races, and whatever else went wrong."""
    return _joined(report, *race_check(report, most), *filter(None, _what_went_wrong(report, 6)))


def full_report(report: Figures, number: int | None = None) -> str:
    """With a step's number, that step in as much detail as the whole run otherwise gets."""
    steps, word = report["steps"], _step_word(report)
    lines = [*_title(report), *(_switches(each, report["run"]) for each in report["switches"])]
    marks_timed = not all(each["timed_by_kernel"] for each in steps)
    lines += _how_it_was_timed(report, marks_timed)
    if number is not None:
        if not (chosen := [each for each in steps if each["number"] == number]):
            raise ValueError(f"there is no {word} {number}: the recording has {len(steps)}")
        table = step_table(chosen, word, marks_timed=marks_timed)
        return _joined(report, *lines, "", *table, *details(f"{word.capitalize()} {number}", chosen[0]))
    lines += [
        *_overview(report),
        "",
        *_all_waits(report, _PLACES_IN_FULL),
        *_other_lists(report),
    ]
    if report["serving"]:
        lines += ["", *request_table(report["requests"])]
    has_text = not report["serving"]  # which must be whole
    shown = [each for i, each in enumerate(steps) if (has_text and each["tokens"]) or i < _MOST_STEPS]
    lines += ["", *step_table(shown, word, marks_timed=marks_timed)]
    if len(steps) > len(shown):
        lines.append(f"  And {len(steps) - len(shown):,} more. See report --step N, or --json.")
    for each in report["switches"] or [report]:
        if len(report["switches"]) > 1:
            lines += ["", "", _switches(each, report["run"])]
        lines += ["", *serving_lines(each["serving"])] if each["serving"] else []
        lines += ["", *_speculation(each)] if each["speculation"] else []
        for key in filter(each.get, _PARTS):
            lines += [
                *details(_PARTS[key][0 if word == "token" else 1 if each["serving"] else 2], each[key]),
                "",
                *wrapped(each[key]["verdict"]),
            ]
    if report["total"] and not report["tokens"]:
        lines += details(f"A {word}", report["total"])
    races = [*race_check(report)]
    return _joined(report, *lines, *_what_went_wrong(report), *(["", *races] if races else []))


def _joined(report: Figures, *lines: str) -> str:
    warning = f"This recording is cut short: {report['cut_short']}." if report["cut_short"] else ""
    card = report["run"] and report["run"]["predicted_for"]
    prediction = f"All times here are predicted for {card}. None was measured." if card else ""
    return printable("\n".join([*wrapped(warning), *wrapped(prediction), *lines]))


def _timed(time: int, text: str) -> list[str]:
    return wrapped(text, f"{duration(time):>9}  ")


def _step_word(report: Figures) -> str:
    has_several_tokens = report["serving"] or report["speculation"]
    return "token" if (report["prompt"] or report["decode"]) and not has_several_tokens else "step"


def _speculation(figures: Figures) -> list[str]:
    if not (of := figures["speculation"]):
        return []
    kept = f"Of {counted(of['guessed'], 'guess')}, {of['kept']:,} were kept: {of['acceptance']:.0%}."
    return [f"A pass of the model gave {of['tokens_per_pass']:.2f} tokens. {kept}"]


# What ran


def _title(report: Figures) -> Iterator[str]:
    if run := report["run"]:
        name = f"{run['model']} in {run['dtype']}" if run["dtype"] else run["model"]
        about = "; ".join(filter(None, [run["machine"], run["software"], run["date"]]))
        yield from wrapped(f"{name}: {about}")


def _switches(each: Figures, run: Figures | None) -> str:
    since = (
        "On"
        if each["from_token"] == 1
        else f"From {'step' if each['serving'] else 'token'} {each['from_token']}, on"
    )
    chosen = flags(each["values"], run["device"] if run else "")
    return f"{since} {each['device']}{f', with {chosen}' if chosen else ''}"


def _how_it_was_timed(report: Figures, marks_timed: bool) -> Iterator[str]:
    if run := report["run"]:
        calls = {wait["call"] for wait in report["overall"]["waits"]}
        for name in filter(calls.__contains__, run["modelled"]):
            yield f"Modelled, as on a GPU: the wait in a {name}."
        if run["timing"]:
            yield f"The {run['timing']}, aligned to within {duration(report['clock_error_ns'])}."
    if marks_timed:
        yield "So that tracing costs little, only the tokens with a * were timed kernel by kernel."


def _overview(report: Figures) -> Iterator[str]:
    overall, steady, word = report["overall"], report["steady"], _step_word(report)
    yield from wrapped(
        f"{counted(overall['kernels'], 'kernel')}, {counted(overall['copies'], 'copy')} and "
        f"{counted(overall['memsets'], 'memset')} on {counted(overall['streams'], 'stream')}, from "
        f"{counted(overall['threads'], 'host thread')}. They took the device {duration(overall['busy_ns'])}. "
        f"The most that were queued at once was {overall['max_queued']:,}."
    )
    for note in overall["notes"]:  # before the verdict, since they limit what it means
        yield from wrapped(note, "  - ")
    yield ""
    time, busy = duration(steady["duration_ns"]), duration(steady["busy_ns"])
    times = f"takes {time}, and the device works for {busy} of that"
    if steady["steps"] > 1:
        which = f"{word}s {steady['first']} to {steady['last']}"
        yield from wrapped(f"The verdict is about the steady {which}. The median one {times}.")
    elif steady["steps"]:
        yield from wrapped(f"The verdict is about {word} {steady['first']} alone. It {times}.")
    yield from [*wrapped(report["verdict"]), *_gains(report)]


def _gains(report: Figures) -> list[str]:
    steady, word = report["steady"], _step_word(report)
    if why := steady["no_gains_because"]:
        return wrapped(f"What the waits are worth cannot be said: {why}." if steady["steps"] else "")
    no_waits, graph = shorter_by(steady["gain_without_waits_ns"]), shorter_by(steady["gain_as_graph_ns"])
    return wrapped(f"Predicted: with no waits a {word} would be {no_waits}, and as a graph {graph}.")


def _where_the_time_went(figures: Figures, subject: str) -> Iterator[str]:
    n, total = figures["steps"], figures["duration_ns"]
    speed = f", or {figures['tok_s']:.1f} tokens/s (mean of {counted(n, subject[2:])})"
    yield f"Where {subject}'s time went: {duration(total / n)}{'' if subject == 'the prompt' else speed}"
    for name, time in figures["host"]["phases_ns"].items():
        if time or name != "work":
            yield f"  {name:<8}{duration(time / n):>9}{time / max(1, total):>7.1%}   {PHASES[name]}"


def _what_was_queued(figures: Figures, of_switches: Figures) -> Iterator[str]:
    if waits := figures["host"]["waits"]:
        yield f"The host waited in {max(waits, key=lambda wait: sum(wait['during_ns'].values()))['call']}."
    in_detail = of_switches["decode_by_kernel"] or figures
    depth, n_ops = in_detail["queue"]["depth_when_decode_returned"], figures["queue"]["operations"]
    yield (
        f"When decode() returned, {depth:.0f} operations were still queued; "
        f"a {'step' if of_switches['speculation'] else 'token'} has {n_ops / figures['steps']:.0f}."
    )
    if in_detail is not figures:
        yield f"Of those tokens, {in_detail['steps']:,} were timed kernel by kernel."


# The waits


def _all_waits(report: Figures, n_in_full: int) -> Iterator[str]:
    """Those of the steady steps come first, by what they are worth."""
    places = sorted(report["overall"]["waits"], key=lambda w: (-(w["gain_ns"] or 0), not w["per_step"]))
    yield "Waits: those of the loop, and then the rest" if places else "No wait for the device was recorded."
    for place in places[:n_in_full]:
        yield from _waits(place, _step_word(report))
    if rest := places[n_in_full:]:
        yield from ["", *_brief_waits(rest, with_causes=True)]


def _brief_waits(places: list[Figures], *, with_causes: bool) -> Iterator[str]:
    for place in places[:_PLACES_IN_FULL]:
        yield from _timed(place["time_ns"], _heading(place) + (f": {place['cause']}" if with_causes else ""))
    if rest := places[_PLACES_IN_FULL:]:
        yield from _timed(sum(each["time_ns"] for each in rest), f"at {counted(len(rest), 'more place')}")


def _called(call: str, caller: str | None) -> str:
    return f"{call}, from {caller}" if caller else call


def _heading(place: Figures) -> str:
    through = f", through {place['library']}" if place["library"] else ""
    times = f", {place['count']:,} times" if place["count"] > 1 else ""
    per_step = f" ({round(place['per_step'], 2):g} in a steady step)" if place["per_step"] and times else ""
    return _called(place["call"], place["where"]) + through + times + per_step


def _worth(place: Figures, word: str) -> str:
    blocked, gain = duration(place["blocked_ns"]), shorter_by(place["gain_ns"])
    return f"blocks for {blocked}; without it a {word} would be {gain} (predicted)"


def _waits(place: Figures, word: str) -> Iterator[str]:
    longest = place["longest"]
    yield from ["", *_timed(place["time_ns"], _heading(place))]
    split = f"{duration(place['queue_ns'])} for the queue"
    if place["not_in_file_ns"]:
        split += f" ({duration(place['not_in_file_ns'])} probably for work that is not in the file)"
    if place["moving_ns"]:
        split += f", and {duration(place['moving_ns'])} moving bytes"
    target = longest["for"] + (" (inferred)" if place["inferred"] == place["count"] else "")
    if longest["moving_ns"]:
        target += f". The bytes moved for {duration(longest['moving_ns'])}"
    kernels = [f"{name} {duration(time)}" for name, time in place["kernels_ns"].items()]
    rows = {
        "why": place["cause"],
        "worth": "" if place["gain_ns"] is None else _worth(place, word),
        "split": split if place["queue_ns"] or place["moving_ns"] else "",
        "for": target if place["count"] == 1 else "",
        "longest": f"{duration(longest['time_ns'])}, for {target}" if place["count"] > 1 else "",
        "caller": longest["caller"] if longest["caller"] != place["where"] and not place["library"] else "",
        "meanwhile": ", ".join(kernels[:3]),
        "to avoid": place["remedy"],
    }
    for label, text in rows.items():
        if text:
            yield from wrapped(text, f"{'':11}{label + ':':<11}")


# The rest


def _other_lists(report: Figures) -> Iterator[str]:
    overall = report["overall"]
    if overall["slow_calls"]:
        yield from ["", "Slow calls that did not wait for the device"]
    for call in overall["slow_calls"][:_MOST_ROWS]:
        loading = f": {duration(call['loading_ns'])} of it loading code" if call["loading_ns"] else ""
        yield from _timed(call["time_ns"], _called(call["call"], call["caller"]) + loading)
    waits = [
        f"{w['stream']} waits for {w['for']}, {counted(w['count'], 'time')}" for w in overall["stream_waits"]
    ]
    yield from ["", *listed("Streams that wait for others", waits[:_MOST_ROWS])] if waits else []
    if overall["devices_busy_ns"]:
        yield from ["", "Busy time by device"]
    for device, time in overall["devices_busy_ns"].items():
        yield from _timed(time, device)


def _what_went_wrong(report: Figures, most_lines: int | None = None) -> Iterator[str]:
    """Last, where a terminal leaves it in sight."""
    if report["discarded_steps"]:
        yield f"Queued ahead and then discarded: {counted(report['discarded_steps'], 'step')}."
    if fault := report["fault"]:
        who, n_since = fault["reported_by"], fault["enqueued_since"]
        later = "" if n_since is None else f", {counted(n_since, 'operation')} later"
        what = "The device faulted" if who == OUTSIDE_ANY_CALL else f"A fault was reported by {who}{later}"
        yield from ["", *wrapped(f"{what}: {fault['message']}", "", most_lines)]
    if report["failure"] and not (fault and fault["message"] in report["failure"]):
        yield from ["", *wrapped(f"The run failed: {report['failure']}", "", most_lines)]
