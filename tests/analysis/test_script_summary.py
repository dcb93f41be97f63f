"""A script's summary is one screen, and its count of waits depends only on their order."""

import json
import re

import pytest

from streamscope.analysis.find_steps import find_steps
from streamscope.analysis.loop_waits import max_waits
from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report, summary
from streamscope.tracing import records as r
from streamscope.tracing.ok_lines import ok_lines
from streamscope.tracing.recording import Recording
from support.scripts import run_source

OK = "# streamscope: ok"


@pytest.mark.parametrize(
    ("source", "numbers"),
    [
        (f"a  {OK}\nb", {1}),
        (f"a  {OK}\r\nb\r\n", {1}),
        ("a  # noqa  #streamscope:ok  \nb", {1}),
        (f"a  {OK}ay\nb  {OK}, but", set()),
        (f"a = '{OK}'\nb = '''\n{OK}\n'''", set()),
        (f"{OK}\na", {1}),
        (f"a\nf(\n  b,\n)  {OK}\nc", {2, 3, 4}),
        (f"f(  {OK}\n  b,\n  # why\n)\nc", {1, 2, 3, 4}),
        (f"f(\n  b,  {OK}\n  c,\n)", {2}),
        (f"a = b + \\\n  c  {OK}", {1, 2}),
        (f"if (a and\n    b):  {OK}\n    c", {1, 2}),
        (f"a  {OK}\nf(", {1}),
    ],
)
def test_the_lines_that_are_marked(source, numbers):
    assert ok_lines(source.split("\n")) == numbers


def script(*turns, pace=lambda number: 10, records=()):
    """Each turn launches a kernel. Then a number is a line that waits, and a word is a kind of wait."""
    info = r.RunInfo("s.py", "", "cpu", "machine", "", "", 0, None, "", [], "script")
    made = [info, r.StreamOpened("default"), r.OpTable([r.OpInfo("kernel", "add")]), r.StepBegan(0)]
    made.append(r.SourceFile("s.py", [f"line_{n}()" + f"  {OK}" * (n == 9) for n in range(1, 200)]))
    now = 1
    for number, waits in enumerate(turns):
        calls = [r.Call("step", kind="annotation"), r.Call("add", kind="launch", source="s.py:1"), None]
        for each in waits:
            kind, line = ("wait", each) if isinstance(each, int) else (each, 1)
            call = r.Call(
                kind, None, (r.Place(0, number + 1),), "wait" if "." in kind else kind, f"s.py:{line}"
            )
            calls += [r.Call(kind, kind="operator"), call, None, None] if "." in kind else [call, None]
        times = [now + i * pace(number) for i in range(len(calls) + 1)]
        made += [
            r.Calls(times, [*calls, None]),
            r.Enqueued(0, [0], times[1:2], [1]),
            r.Finished(0, times[1:3]),
        ]
        now = times[-1] + 1
    recording = Recording([*made, *records, r.Stopped(now, "stopped")])
    recording.complete()
    find_steps(recording)
    return recording


COUNTS = {
    "none": ([[]] * 8, 0),
    "in each step": ([[2, 3, 3]] * 8, 3),
    "in every tenth step": (([[2]] + [[]] * 9) * 2, 1),
    "several in every tenth step": (([[2]] * 9 + [[2, 3, 4]]) * 2, 3),
    "in different steps": ([[2], [3]] * 4, 1),
    "marked": ([[2, 9, 9]] * 8, 1),
    "more in the first step": ([[2, 2, 3], *[[2]] * 7], 1),
    "only while it warms up": ([[2]] * 3 + [[]] * 7, 0),
    "in the first of two phases": ([[2]] * 8 + [[]] * 12, 1),
    "only once": ([[]] * 6 + [[2], []], 0),
    "a full queue, and a drain": ([["queue full", "drain"]] * 8, 0),
    "saving now and then": ([[], [], ["torch.save"] * 5] * 3, 0),
    "saving in each step": ([["torch.save"] * 5] * 8, 5),
    "no loop": ([[2, 3, 9, "torch.save"]], 2),
}


@pytest.mark.parametrize("name", COUNTS)
def test_the_count_is_the_same_at_any_speed(name):
    turns, expected = COUNTS[name]
    paces = [lambda n: 10, lambda n: 10**7 if n < 4 else 10, lambda n: 10 + 10**6 * n]
    recordings = [script(*turns, pace=pace) for pace in paces]
    assert [max_waits(each) for each in recordings] == [expected] * 3
    assert len({summary(report(each)) for each in recordings}) == 1


def test_it_stays_short_whatever_the_script_does():
    races = [r.Race("s.py:1", "s.py:2", 0, 0, f"race {n} " + "word " * 500, n >= 50) for n in range(100)]
    others = [each(f"text {n}") for n in range(50) for each in (r.Note, r.Unchecked)]
    turns = [[*range(10, 150), 149]] * 4
    lines = summary(report(script(*turns))).splitlines()
    assert len(lines) <= 24 and "s.py:149" in lines[3] and "twice a step" in lines[3]
    n_shown = sum(line.startswith("s.py:") for line in lines)
    assert f"And {140 - n_shown} more: see" in "\n".join(lines)
    figures = report(script(*turns, records=[*races, *others, r.Failed("word " * 500, 1)]))
    lines = summary(figures).splitlines()
    assert lines[0] == "50 races" and len(lines) < 80 and max(map(len, lines)) <= 80
    assert "No race" not in summary(figures) and "race 49" in full_report(figures)


def test_what_limits_the_run_is_still_said():
    figures = report(script([2], [2], records=[r.Note("A note.")] * 2 + [r.CutShort("it was killed")]))
    text = summary(figures)
    assert text.count("A note.") == 1 and "cut short: it was killed" in text
    assert "not followed to its end" in text and "No race" not in text
    hidden = summary(figures, hides_verdicts=True)
    assert "s.py:2  line_2()" in hidden and "why:" in text and "why:" not in hidden


TRAINING = """
import io, torch
model = torch.nn.Linear(4, 2).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda")
for step in range(21):
    x = torch.ones(3, 4).to("cuda")
    loss = model(x).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    last = max(
        loss.item(), 0
    )  # streamscope: ok
    if step % 10 == 0:
        text = f"{loss:.1f} # streamscope: ok"
        torch.save(model.state_dict(), io.BytesIO())
"""
EXPECTED = """\
No race was found.

script.py has up to 3 waits in a step (20 steady steps).
script.py:6  x = torch.ones(3, 4).to("cuda")                         once a step
    why: a copy without non_blocking=True blocks until it has run
    fix: copy a constant only once, or use .pin_memory() and non_blocking=True
script.py:9  scaler.step(optimizer)
  Tensor.item in torch/amp/grad_scaler.py once a step
    why: GradScaler asks the device whether a gradient overflowed
    fix: give the optimizer fused=True
script.py:15  text = f"{loss:.1f} # streamscope: ok"       once in 2 of 20 steps
    why: the host needs a number from the device
    fix: keep that number on the device, and read it once at the end

Marked as ok: 20 waits, at script.py:12
Set-up, saving and the rest: 8 waits, at script.py:16, script.py:3
"""


def test_a_training_script_from_windows(tmp_path):
    run = run_source(tmp_path, TRAINING.replace("\n", "\r\n"))
    assert re.sub(r"(?<=grad_scaler.py):\d+ +", " ", run.stdout).strip().startswith(EXPECTED)
    measured, _ = run.stdout.strip().split("\n\nThis is predicted for the H100")
    assert summary(json.loads(json.dumps(report(run.recording)))) == measured
