"""A predicted host has its own time and CUDA's launches, and nothing else of the machine that it ran on."""

import json
import re

import pytest

from streamscope.analysis.files import read_recording
from streamscope.analysis.find_steps import find_steps
from streamscope.analysis.prediction import predicted
from streamscope.analysis.prediction_text import _range, with_prediction
from streamscope.analysis.report import report
from streamscope.analysis.report_text import summary
from streamscope.analysis.steady import steady
from streamscope.cli.main import main
from streamscope.tracing import records as r
from streamscope.tracing.recording import Recording
from streamscope.visualizer.bundled import find_recording
from support import ROOT
from support.profiles import training

US, MS = 1_000, 1_000_000
ADD = r.OpInfo("kernel", "add", bytes=4096)
LARGE = r.OpInfo("kernel", "add", bytes=10**10)  # an H100 needs a few ms


def script(*turn, stall=lambda n: 10, notes=(), work=""):
    """Eight turns. In each, a list of operations is a launch, a number own time, and a text a wait."""
    table = [*dict.fromkeys(op for each in turn if isinstance(each, list) for op in each)]
    made = [r.RunInfo("s.py", "", "cpu", "this CPU", "", "", 0, None, "", [], "script"), r.OpTable(table)]
    made += [r.StreamOpened("default"), r.StepBegan(0), *map(r.Note, notes)]
    entries, n_ops = [], 0

    def add(call, own=0):
        entries.append((entries[-1][0] + stall(len(entries)) if entries else 1, call, own))
        return entries[-1][0]

    for _ in range(8):
        add(r.Call("step", kind="annotation"), 1)
        for each in turn:
            if isinstance(each, int):
                add(r.Call(work, kind="annotation" if work else "other"))
                add(None, each)
            elif isinstance(each, str):
                add(r.Call("Tensor.item", None, (r.Place(0, n_ops),), "wait", each))
                add(None)
            else:
                begin, end, n = add(r.Call("launch", kind="launch")), add(None), len(each)
                costs, n_ops = [end - begin - 1] + [0] * (n - 1), n_ops + n
                made.append(r.Enqueued(0, [*map(table.index, each)], [begin] * n, costs))
                made.append(r.Finished(0, [begin, *[end] * (2 * n - 1)]))
        add(None)
    times, calls, own = map(list, zip(*entries, strict=True))
    recording = Recording([*made, r.Calls(times, calls, 0, own), r.Stopped(times[-1], "stopped")])
    recording.complete()
    find_steps(recording)
    return recording


def text_of(recording, card=None, **options):
    return summary(with_prediction(report(recording), recording, card), **options)


@pytest.mark.parametrize(
    ("launch", "microseconds"),
    [
        ([ADD], 10),
        ([ADD._replace(family="product")], 25),
        ([ADD._replace(n_kernels=3)], 18),
        ([ADD._replace(variant="a1")], 21),
        ([r.OpInfo("upload", "", bytes=4, memory="pinned")], 12),
        ([ADD] * 101, 30),
    ],
)
def test_a_step_is_the_scripts_own_time_and_its_launches(launch, microseconds):
    step = steady(predicted(script([ADD], launch, 5 * MS), "h100")).steps[2]
    assert step.duration == 5 * MS + (10 + microseconds) * US + 1


@pytest.mark.parametrize("wait", [[], ["s.py:2"]])
def test_a_dataloaders_workers_matter_only_if_they_are_slower_than_the_rest(wait):
    def step(period):
        turn = period, [LARGE], *wait
        return steady(predicted(script(*turn, work="_MultiProcessingDataLoaderIter"), "h100")).duration

    assert step(2 * MS) == step(0) > 3 * MS and step(20 * MS) == 20 * MS


@pytest.mark.parametrize(
    ("turn", "limited_by"),
    [
        ([[ADD]] * 50 + ["s.py:2"], "host"),
        ([[LARGE], 100 * US, "s.py:2"], "device"),
        ([[LARGE], "s.py:2", 4 * MS], "waits"),
        ([[LARGE], 5 * MS], "unclear"),
    ],
)
def test_a_busy_machine_changes_nothing(turn, limited_by):
    stalls = [lambda n: 10, lambda n: 50 * MS, lambda n: 10 + n * 7919 % 13 * MS]
    recordings = [script(*turn, stall=each) for each in stalls]
    first, *others = (report(predicted(each, "h100"))["steady"] for each in recordings)
    assert first["limited_by"] == limited_by and others == [first] * 2
    assert len(set(map(text_of, recordings))) == 1


def test_the_summary_ends_with_the_prediction_and_ranks_the_waits_by_it():
    turn = [[LARGE], "s.py:2", "s.py:2", [ADD], [LARGE], "s.py:3", 3 * MS]
    recording = script(*turn, notes=[f"{r.NOT_FUSED}, so its launches are overstated."])
    waits, prediction = text_of(recording).split(
        "This is predicted for the H100, and holds for the sizes that"
    )
    assert re.search(r"A step takes [\d.]+ to [\d.]+ ms. The GPU is busy for [\d.]+ ms of that", prediction)
    assert re.search(r"at most: 1.5 to [\d.]+ ms at s.py:3, .* at\s+s.py:2", prediction)
    assert "Removing all waits" in prediction and prediction.endswith("launches are overstated.")
    assert not re.search(r"[1-9]\.?\d\.?[1-9]", prediction) and "overstated" not in waits
    assert waits.index("once a step") < waits.index("twice a step")
    hidden = text_of(recording, "t4", hides_verdicts=True)
    assert "predicted for the T4" in hidden and not re.search("limits|busy|gain", hidden)
    assert hidden.index("once a step") > hidden.index("twice a step")


def test_the_summary_stays_one_screen():
    turn = [each for n in range(30) for each in ([LARGE], f"{'long/' * n}s.py:{n}", MS)]
    lines = text_of(script(*turn, notes=["A note."])).splitlines()
    assert len(lines) <= 24 and "no more at the others" in " ".join(lines)


@pytest.mark.parametrize(
    ("times", "text"),
    [
        ([851_234, 2_549_000], "0.85 to 2.5 ms"),
        ([12_345, 12_400], "12 µs"),
        ([0, 99_900], "0 to 0.1 ms"),
        ([999 * MS], "1 s"),
        ([1234e9], "1200 s"),
        ([0, 0], "nothing"),
    ],
)
def test_a_range_has_two_digits(times, text):
    assert _range(times) == text


@pytest.mark.parametrize(
    ("name", "added"), [("default", 0), ("launch-bound", 55), ("mystery-3", 73), ("mystery-1", 60)]
)
def test_our_llama_starves_an_h100_and_keeps_what_a_switch_adds(name, added):
    measured = read_recording(find_recording(name))
    before, figures = report(measured), report(predicted(measured, "h100"))
    assert figures["steady"]["limited_by"] == "host"
    assert 3 < figures["steady"]["duration_ns"] / MS - added < 5  # 364 kernels at 9 µs, and the Python
    assert figures["run"]["bandwidth"] is None and figures["run"]["predicted_for"] == "h100"
    assert not any(
        each in json.dumps(figures) for each in (measured.info.machine, measured.switches[0].device)
    )
    assert report(measured) == before


def test_the_commands_take_a_card(tmp_path, capsys):
    assert main(["report", "default", "--gpu", "A100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["run"]["predicted_for"] == "a100"
    assert main(["replay", "default", "--gpu", "t4"]) == 0
    assert "predicted for t4" in capsys.readouterr().out
    for out in (tmp_path / "run.json", tmp_path / "run.svg"):
        assert main(["export", "default", "--gpu", "t4", "-o", str(out)]) == 0
        assert "predicted" in out.read_text().lower()


@pytest.mark.parametrize("command", ["run", "replay", "report", "export"])
def test_an_unknown_card_lists_the_known_ones(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "--gpu", "h1000", "missing.py"])
    assert "h100, a100, rtx4090, t4" in capsys.readouterr().err


def test_what_cannot_be_predicted_is_refused(tmp_path, capsys):
    training().save(profile := tmp_path / "profile.json")
    old = ROOT / "tests/formats/version-2-script.jsonl"
    for words, reason in [
        (["report", profile], "record_shapes=True"),
        (["report", old], "Record it again"),
        (["replay", old], "Record it again"),
        (["replay"], "needs a recording"),
        (["run", "--device", "cuda", __file__], "Choose one"),
        (["run", "-m", "pytest"], "tests have none"),
    ]:
        assert main([words[0], "--gpu", "h100", *map(str, words[1:])]) == 2
        assert reason in capsys.readouterr().err
    assert main(["replay", str(old)]) == 0 and "predict" not in capsys.readouterr().out
    with pytest.raises(ValueError, match="already a prediction"):
        predicted(predicted(script([ADD]), "t4"), "h100")
