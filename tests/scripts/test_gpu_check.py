"""`make gpu-check` without a GPU, so that a typo cannot waste a run on one."""

import importlib
import math
import os
import re
import subprocess
import sys
import tarfile
from unittest import mock

import pytest
import timing
import torch
from tracing_cost import Cost

from streamscope.common.switches import SWITCHES, flag
from streamscope.kernels import bandwidth
from streamscope.runtime.cuda.compiled import compile_for
from streamscope.runtime.cuda.targets import TARGETS
from support import ROOT
from support.cuda_double import cuda_double

pytestmark = pytest.mark.full

SCRIPTS = ROOT / "scripts"


@pytest.fixture
def script():
    return importlib.import_module


@pytest.fixture
def passes(script, small, tmp_path, monkeypatch):
    """Runs a step, or some checks, in this process."""
    monkeypatch.setattr(bandwidth, "_ROWS_AND_PASSES", {"cpu": (8, 1), "cuda": (8, 1)})
    monkeypatch.setitem(script("gpu_measures")._N_TIMED_AND_ROUNDS, "cuda", (3, 1))

    def run(device, step):
        steps, setting = script("gpu_step"), script("gpu_measures").Setting(device, tmp_path, [str(small)])
        return steps.run(steps.checks_of(step, setting) if isinstance(step, str) else step, setting)

    return run


def test_it_goes_on_after_a_failure_and_a_hang_and_keeps_to_its_time(script, tmp_path):
    check = script("gpu_check")

    def step(name, code, limit_s=60):
        return [check.Step(name, ["sh", "-c", code], limit_s)]

    (recordings := tmp_path / "recordings").mkdir()
    groups = [
        step("fails", "echo the reason; exit 1"),
        step("hangs", "echo so far; exec sleep 60", 0.2),
        step("works", f"touch {recordings}/a.jsonl"),
        step("takes the rest", "exec sleep 60"),
        step("comes too late", "true"),
    ]
    assert not check.run_all(groups, "Title", tmp_path, recordings, 1.5)
    report = (tmp_path / "report.md").read_text()
    verdicts = re.findall(r"\| ([\w ]+) \| \d+ \|", report)
    assert verdicts == ["FAILED", "out of time", "passed", "out of time", "not run"]
    assert ("the reason" in report, "so far" in report) == (True, True)
    with tarfile.open(tmp_path / "recordings.tar.gz") as archive:
        assert archive.getnames() == ["recordings", "recordings/a.jsonl"]
    assert check.run_all(groups[2:3], "Title", tmp_path, recordings, 60)
    assert check.TIME_LIMIT_S + check._TIME_TO_SUM_UP_S < 8 * 60


def test_the_benchmark_comes_last_and_may_be_cut_off(script, tmp_path):
    check = script("gpu_check")
    groups = check.plan("cuda", ["any"], [], tmp_path)
    names = [group[0].name.split()[0] for group in groups]
    assert (names[:4], names[-1]) == (["requirements", "machine", "tests", "switches"], "bench")
    (recordings := tmp_path / "recordings").mkdir()
    for code, has_passed in [("exec sleep 60", True), ("exit 1", False)]:
        bench = groups[-1][0]._replace(command=["sh", "-c", code])
        assert check.run_all([[bench], [bench]], "Title", tmp_path, recordings, 1) == has_passed


def test_a_step_is_heard_while_it_runs(script, tmp_path, capsys):
    check, printed = script("gpu_check"), ""
    running = check.Running(check.Step("slow", ["sh", "-c", "echo so far; exec sleep 60"]), math.inf)
    while not printed and not running.poll():
        printed = capsys.readouterr().out
    assert (printed, running.finish().output) == ("slow | so far\n", "so far\n")


def test_with_no_usable_gpu_it_stops_at_once_with_the_doctors_reason(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPTS / "gpu_check.py", "--out", tmp_path]
    result = subprocess.run(command, env=hidden, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert re.findall(r"\| (.+) \| (.+) \| \d+ \|", report) == [("requirements", "no usable GPU")]
    assert result.returncode == 1
    assert all("device cuda is not available: " in text for text in (result.stdout, report))


def test_only_what_the_cuda_device_lacks_counts_as_no_usable_gpu(passes, script, monkeypatch):
    with cuda_double(61), pytest.raises(SystemExit, match=str(os.EX_UNAVAILABLE)):
        passes("cuda", "requirements")
    with cuda_double():
        assert passes("cuda", "requirements")
        monkeypatch.setattr(script("gpu_step"), "check_requirements", lambda index: 1 / 0)
        assert not passes("cuda", "requirements")


def test_a_step_goes_on_after_a_check_that_fails_or_raises(passes, capsys):
    def finding(holds):
        return lambda setting: [(f"holds: {holds}", holds)]

    assert passes("cpu", [finding(True), finding(None)])
    assert not passes("cpu", [finding(False), finding(True)])
    assert not passes("cpu", [lambda setting: 1 / 0, finding(True)])
    assert capsys.readouterr().out.count("holds: True") == 3


def test_a_test_file_that_cannot_be_imported_stops_no_other(script, tmp_path):
    check, files = script("gpu_check"), {"broken": "import no_such_package", "sound": "def test(): pass"}
    for name, source in files.items():
        (tmp_path / f"test_{name}.py").write_text(source)
    command = check.plan("cuda", ["any"], [str(tmp_path)], tmp_path)[2][0].command
    command = command[: command.index("gpu") - 1]  # what follows needs our conftest.py
    assert "1 passed, 1 error" in subprocess.run(command, capture_output=True, text=True).stdout


def test_a_slow_card_is_timed_for_fewer_rounds(monkeypatch):
    monkeypatch.setattr(timing, "answer", answer := mock.Mock(return_value=mock.Mock(decode_tok_s=7)))
    assert (timing.speeds_in_turns([None], 5), answer.call_count) == ([[7]] * 5, 6)
    assert (timing.speeds_in_turns([None], 5, limit_s=0), answer.call_count) == ([[7]], 6 + 2)


def test_every_value_of_every_switch_is_tried(script):
    tried = " ".join(script("gpu_measures").FLAGS)
    named = [
        flag(name, value) for name, each in SWITCHES.items() if each.type is str for value in each.offered[1:]
    ]
    assert [each for each in [*named, *map(flag, SWITCHES)] if each not in tried] == []


@pytest.mark.parametrize(
    "step", ["machine", "kernels", "switches", "profiler", "tracing", "sampling", "speed"]
)
def test_each_step_on_cpu(passes, capsys, step):
    assert passes("cpu", step)
    assert capsys.readouterr().out


@pytest.mark.parametrize("step", ["machine", "sampling", "tracing", "speed", "kernels", "switches"])
def test_each_step_on_the_double(passes, script, monkeypatch, step):
    monkeypatch.setattr(script("gpu_measures"), "LEAST_SPEED_KEPT", 0)  # the double's speed means nothing
    monkeypatch.setattr(script("gpu_measures"), "_N_SAMPLES", 1)
    with cuda_double():
        assert passes("cuda", step)


def test_a_traced_run_that_is_too_slow_fails(passes, script, monkeypatch):
    for kept, has_passed in [(0.91, True), (0.89, False)]:
        monkeypatch.setattr(
            script("gpu_measures"), "tracing_cost", lambda *_, kept=kept: Cost(kept, (0, 1), 1)
        )
        with cuda_double():
            assert passes("cuda", "tracing") == has_passed


def test_the_probes_run_on_the_double_whose_figures_mean_nothing(passes, script, monkeypatch, capsys):
    probes = script("gpu_probes")
    for name, value in {"_DEEPEST_QUEUE": 4, "_N_IN_GRAPH": 3, "_DRIFT_S": 0, "_SPIN_NS": 1000}.items():
        monkeypatch.setattr(probes, name, value)

    def with_no_clock(stamps):
        """The double runs kernels on cpu, which has no globaltimer."""
        return [probes.add(probes.Label("stand-in"), stamps, stamps, probes.TILES["cuda"])] * 3

    monkeypatch.setattr(probes, "clock_launches", with_no_clock)
    with cuda_double():
        passes("cuda", "probes")
    out = capsys.readouterr().out
    assert "ok     taking an anchor waited for the work of 0 streams" in out
    assert ("Traceback" in out, "with a fence" in out, "its last event reads as" in out) == (
        False,
        True,
        True,
    )


@pytest.mark.parametrize("capability", TARGETS)
def test_the_probes_own_kernels_compile(script, capability):
    launches = script("gpu_probes").clock_launches(torch.zeros(16, dtype=torch.int64))
    listings = [compile_for(capability, launch).listings()["PTX"] for launch in launches]
    assert [("%globaltimer" in ptx, "fence.acq_rel.sys" in ptx) for ptx in listings] == [
        (True, False),
        (True, False),
        (True, True),
    ]


def test_timestamps_that_disagree_with_the_profiler_are_noticed(script):
    profiler = script("gpu_profiler")

    def intervals(offset, length, period=100):
        return [mock.Mock(start=offset + period * i, end=offset + period * i + length) for i in range(100)]

    assert profiler.share_inside(intervals(7777, 50), intervals(0, 60), 1) == 1
    assert profiler.share_inside(intervals(0, 70), intervals(0, 60), 1) == 0
    assert profiler.share_inside(intervals(0, 50, period=101), intervals(0, 60), 1) < 0.2


def test_the_whole_rehearsal(small, tmp_path):
    arguments = [
        "--device",
        "cpu",
        "--model",
        small,
        "--out",
        tmp_path,
        "--tests",
        "tests/runtime/test_device_contract.py",
    ]
    result = subprocess.run([sys.executable, SCRIPTS / "gpu_check.py", *arguments])
    report = (tmp_path / "report.md").read_text()
    assert result.returncode == 0, report
    assert "nothing here ran on a GPU" in report
    assert "decode at depth 2,048" in report
    with tarfile.open(tmp_path / "recordings.tar.gz") as archive:
        assert {"recordings/default.jsonl", "recordings/sync-never.jsonl"} <= set(archive.getnames())
