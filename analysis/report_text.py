"""A report as text: in full, and as the few lines that end a run."""

import textwrap
from collections.abc import Iterator

from streamscope.analysis.details_text import details, table_heading, table_row
from streamscope.analysis.overall import Figures
from streamscope.analysis.phases import PHASES
from streamscope.analysis.program_text import program_report, program_summary
from streamscope.common.switches import flags
from streamscope.common.text import one_line, printable
from streamscope.common.units import counted, duration

_WIDTH = 80
_PARTS = [
    ("The prompt", "prompt"),
    ("A token after the prompt", "decode"),
    ("A token that was timed kernel by kernel", "decode_by_kernel"),
]


def summary(report: Figures, *, hides_verdicts: bool = False) -> str:
    """With the last switches: over the tokens after the prompt, or over the prompt if there were none."""
    if "steps" in report:
        return _joined(report, *program_summary(report, hides_verdicts=hides_verdicts))
    last = (report["switches"] or [report])[-1]
    if not (figures := last["decode"] or last["prompt"]):
        return _joined(report, report["verdict"])
    n, total = figures["steps"], figures["duration_ns"]
    if last["decode"]:
        speed = f"{figures['tok_s']:.1f} tokens/s (mean of {counted(n, 'token')})"
        heading = f"Where a token's time went: {duration(total / n)}, or {speed}"
    else:
        heading = f"Where the prompt's time went: {duration(total / n)}"
    phases = [
        f"  {name:<8}{duration(time / n):>9}{time / max(1, total):>7.1%}   {PHASES[name]}"
        for name, time in figures["host"]["phases_ns"].items()
        if time or name != "work"
    ]
    waits, in_detail = figures["host"]["waits"], last["decode_by_kernel"] or figures
    depth = in_detail["queue"]["depth_when_decode_returned"]
    longest = max(waits, key=lambda wait: sum(wait["during_ns"].values()))["call"] if waits else None
    setting = [*_model(report), *(_switches(each, report["run"]) for each in report["switches"][-1:])]
    if hides_verdicts:  # then only what a host profiler would show
        return _joined(report, *setting, heading, *phases, *_conclusion(report, ""))
    return _joined(
        report,
        *setting,
        heading,
        *phases,
        *([f"The host waited in {longest}."] if longest else []),
        f"When decode() returned, {depth:.0f} operations were still queued; "
        f"a token has {figures['queue']['operations'] / n:.0f}.",
        *[f"Of those tokens, {in_detail['steps']:,} were timed kernel by kernel."]
        * (in_detail is not figures),
        *_conclusion(report, figures["verdict"]),
    )


def full_report(report: Figures, token: int | None = None) -> str:
    """With a token's number, that token in as much detail as the whole run otherwise gets."""
    if "steps" in report:
        return _joined(report, *program_report(report, token))
    lines = [*_model(report), *(_switches(each, report["run"]) for each in report["switches"])]
    if run := report["run"]:
        lines.append(f"{run['machine']}; {run['software']}; {run['date']}")
        lines += [
            f"Modelled, as on a GPU: the wait in a {name}."
            for name in run["modelled"]
            if _has_call(report, name)
        ]
        if run["timing"]:
            lines.append(f"The {run['timing']}, aligned to within {duration(report['clock_error_ns'])}.")
        if not all(each["timed_by_kernel"] for each in report["tokens"]):
            lines.append(
                "So that tracing costs little, only the tokens with a * were timed kernel by kernel."
            )
    if token is not None:
        if not (chosen := [each for each in report["tokens"] if each["number"] == token]):
            raise ValueError(f"there is no token {token}: the recording has {len(report['tokens'])}")
        return _joined(
            report, *lines, "", *_token_table(report, chosen), *details(f"Token {token}", chosen[0])
        )
    lines += ["", *_token_table(report, report["tokens"])]
    for each in report["switches"] or [report]:
        if len(report["switches"]) > 1:
            lines += ["", "", _switches(each, report["run"])]
        for title, key in _PARTS:
            if part := each[key]:
                lines += [*details(title, part), "", *textwrap.wrap(part["verdict"], _WIDTH)]
    return _joined(report, *lines, *_conclusion(report, ""))


def _joined(report: Figures, *lines: str) -> str:
    warning = f"This recording is cut short: {report['cut_short']}." if report["cut_short"] else ""
    return printable("\n".join([*textwrap.wrap(warning, _WIDTH), *lines]))


def _has_call(report: Figures, name: str) -> bool:
    parts = [part for part in (report["prompt"], report["decode"]) if part]
    return any(name in call for part in parts for call in part["host"]["calls_ns"])


def _model(report: Figures) -> list[str]:
    return [f"{report['run']['model']} in {report['run']['dtype']}"] if report["run"] else []


def _switches(each: Figures, run: Figures | None) -> str:
    since = "On" if each["from_token"] == 1 else f"From token {each['from_token']}, on"
    chosen = flags(each["values"], run["device"] if run else "")
    return f"{since} {each['device']}{f', with {chosen}' if chosen else ''}"


def _conclusion(report: Figures, verdict: str) -> Iterator[str]:
    sentences = [verdict]
    if report["discarded_steps"]:
        sentences.append(f"Queued ahead and then discarded: {counted(report['discarded_steps'], 'step')}.")
    if fault := report["fault"]:
        n_since = fault["enqueued_since"]
        later = "" if n_since is None else f", {counted(n_since, 'operation')} later"
        sentences.append(f"A fault was reported by {fault['reported_by']}{later}: {fault['message']}")
    elif report["failure"]:
        sentences.append(f"The run failed: {report['failure']}")
    for sentence in sentences:
        yield from textwrap.wrap(sentence, _WIDTH)


def _token_table(report: Figures, tokens: list[Figures]) -> Iterator[str]:
    has_marks = not all(each["timed_by_kernel"] for each in report["tokens"])
    yield f"{table_heading('token')}{'read':<16}text"
    for token in tokens:
        source = f" ({token['read_from_token']}'s)" if token["read"] in ("stale", "torn") else ""
        row = table_row(token, "*" if has_marks and token["timed_by_kernel"] else "")
        yield f"{row}{(token['read'] or '') + source:<16}{one_line(token['text'])}"
