"""The report of a run with no tokens as text. What its reader came for, the waits, is at the top."""

import textwrap
from collections.abc import Iterator

from streamscope.analysis.details_text import details, table_heading, table_row
from streamscope.analysis.overall import Figures
from streamscope.common.text import one_line
from streamscope.common.units import counted, duration

_WIDTH = 80
_PLACES_IN_SUMMARY, _PLACES_IN_FULL, _MOST_ROWS, _MOST_STEPS = 3, 20, 12, 40


def program_summary(
    report: Figures, most_places: int = _PLACES_IN_SUMMARY, *, hides_verdicts: bool = False
) -> Iterator[str]:
    run, overall = report["run"], report["overall"]
    yield one_line(
        f"{run['model']}: " + "; ".join(filter(None, [run["software"], run["machine"], run["date"]]))
    )
    is_script = run["kind"] == "script"
    if hides_verdicts:  # then only what a host profiler would show
        for place in overall["waits"][: None if is_script else most_places]:
            yield from _wrapped(_heading(place), f"{duration(place['time_ns']):>9}  ")
        yield from _what_went_wrong(report) if is_script else []
        return
    yield from _wrapped(
        f"{counted(overall['kernels'], 'kernel')}, {counted(overall['copies'], 'copy')} and "
        f"{counted(overall['memsets'], 'memset')} on {counted(overall['streams'], 'stream')}, from "
        f"{counted(overall['threads'], 'host thread')}. They took the device {duration(overall['busy_ns'])}. "
        f"The most that were queued at once was {overall['max_queued']:,}."
    )
    for note in overall["notes"] if is_script else []:
        yield from _wrapped(note)
    yield from ["", *_wrapped(report["verdict"]), ""]
    yield "Waits, by their total time" if overall["waits"] else "No wait for the device was recorded."
    for place in overall["waits"][:most_places]:
        yield from _waits(place)
    rest = overall["waits"][most_places:]
    if rest and is_script:  # every wait is listed, but the shorter ones briefly
        yield ""
        for place in rest:
            yield from _wrapped(f"{_heading(place)}: {place['cause']}", f"{duration(place['time_ns']):>9}  ")
    elif rest:
        time = duration(sum(place["time_ns"] for place in rest))
        yield from ["", f"  And {time} at {counted(len(rest), 'more place')}. See report --json."]
    if is_script:
        yield from _what_went_wrong(report)
    elif overall["notes"]:
        yield from ["", "What the file does not say"]
        for note in overall["notes"]:
            yield from _wrapped(note, "  - ")


def _what_went_wrong(report: Figures) -> Iterator[str]:
    """Last, where a terminal leaves it in sight."""
    races, warnings = report["overall"]["races"], report["overall"]["warnings"]
    if report["fault"]:
        yield from ["", *_wrapped(f"The device faulted: {report['fault']['message']}")]
    if report["failure"]:
        yield from ["", *_wrapped(f"The run failed: {report['failure']}")]
    for noun, found in [("warning", warnings), ("race", races)]:
        if found:
            yield from ["", counted(len(found), noun)]
            for each in found:
                yield from _wrapped(each["message"], "  - ")
    if unchecked := report["overall"]["unchecked"]:
        yield from ["", "The check for races was incomplete"]
        for message in unchecked:
            yield from _wrapped(message, "  - ")
    elif not races:
        yield from ["", "No race was found."]


def program_report(report: Figures, step: int | None) -> Iterator[str]:
    overall, steps = report["overall"], report["steps"]
    if step is not None:
        if not 1 <= step <= len(steps):
            raise ValueError(f"there is no step {step}: the recording has {len(steps)}")
        yield from [*_step_table([steps[step - 1]]), *details(f"Step {step}", steps[step - 1], _MOST_ROWS)]
        return
    yield from program_summary(report, _PLACES_IN_FULL)
    if overall["slow_calls"]:
        yield from ["", "Slow calls that did not wait for the device"]
        for call in overall["slow_calls"][:_MOST_ROWS]:
            text = _called(call["call"], call["caller"])
            if call["loading_ns"]:
                text += f": {duration(call['loading_ns'])} of it loading code"
            yield from _wrapped(text, f"{duration(call['time_ns']):>9}  ")
    if overall["stream_waits"]:
        yield from ["", "Streams that wait for others"]
        for each in overall["stream_waits"][:_MOST_ROWS]:
            yield f"  {each['stream']} waits for {each['for']}, {counted(each['count'], 'time')}"
    if overall["devices_busy_ns"]:
        yield from ["", "Busy time by device"]
        yield from (f"{duration(time):>9}  {device}" for device, time in overall["devices_busy_ns"].items())
    yield from ["", *_step_table(steps[:_MOST_STEPS])]
    if len(steps) > _MOST_STEPS:
        yield f"  And {len(steps) - _MOST_STEPS:,} more. See report --step N, or --json."
    yield from details("A step", report["total"], _MOST_ROWS)


def _wrapped(text: str, label: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, label, " " * len(label), break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(one_line(text))


def _called(call: str, caller: str | None) -> str:
    return f"{call}, from {caller}" if caller else call


def _heading(place: Figures) -> str:
    through = f", through {place['library']}" if place["library"] else ""
    times = f", {place['count']:,} times" if place["count"] > 1 else ""
    return _called(place["call"], place["where"]) + through + times


def _waits(place: Figures) -> Iterator[str]:
    longest, total = place["longest"], place["time_ns"]
    is_repeated = place["count"] > 1
    yield from ["", *_wrapped(_heading(place), f"{duration(total):>9}  ")]
    split = f"{duration(place['queue_ns'])} for the queue"
    if place["not_in_file_ns"]:
        split += f" ({duration(place['not_in_file_ns'])} probably for work that is not in the file)"
    if place["moving_ns"]:
        split += f", and {duration(place['moving_ns'])} moving bytes"
    target = longest["for"] + " (inferred)" * (place["inferred"] == place["count"])
    if longest["moving_ns"]:
        target += f". The bytes moved for {duration(longest['moving_ns'])}"
    kernels = [f"{name} {duration(time)}" for name, time in place["kernels_ns"].items()]
    rows = {
        "why": place["cause"],
        "split": split if place["queue_ns"] or place["moving_ns"] else "",
        "longest" if is_repeated else "for": f"{duration(longest['time_ns'])}, for {target}"
        if is_repeated
        else target,
        "caller": longest["caller"] if longest["caller"] != place["where"] and not place["library"] else "",
        "meanwhile": ", ".join(kernels[:3]),
        "to avoid": place["remedy"],
    }
    for label, text in rows.items():
        if text:
            yield from _wrapped(text, f"{'':11}{label + ':':<11}")


def _step_table(steps: list[Figures]) -> Iterator[str]:
    yield f"{table_heading('step')}name"
    yield from (f"{table_row(step)}{one_line(step['name']):.60}".rstrip() for step in steps)
