"""`streamscope run` as a command: the script's process, its ending, and the screen."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from streamscope.analysis import long_run
from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.cli import child_process, script_process
from streamscope.cli.main import main
from streamscope.tracing.recording import Recording
from streamscope.tracing.wire import decode
from streamscope.visualizer.bundled import find_recording
from streamscope.visualizer.pages import screen
from streamscope.visualizer.scene import PAGES
from support import ROOT
from support.commands import COMMAND, assert_refused, streamscope
from support.profiles import training
from support.screens import after_keys, paused, text_of
from support.scripts import run_source
from support.terminal import terminal


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "helper.py").write_text("def read(x):\n    return x.item()\n")
    source = """
        import atexit, sys, torch
        from helper import read
        x = torch.ones(1, device="cuda")
        atexit.register(lambda: print(read(x + 1)))
        print(__name__, sys.argv[1:], read(x))
        sys.exit(7)
    """
    run = run_source(tmp_path, source, "--trace", "-x", "two words")
    assert run.returncode == 7
    assert run.stdout.startswith("__main__ ['--trace', '-x', 'two words'] 1.0\n2.0\n\nNo race was found.")
    assert [(wait["where"], wait["count"], wait["library"]) for wait in run.overall["waits"]] == [
        ("helper.py:2", 2, None)
    ]
    assert "CUDA is modelled on this CPU" in run.stdout


def test_an_exception_has_the_scripts_own_traceback_and_the_recording_is_kept(tmp_path):
    source = """
        import torch
        def add(x):
            return x + torch.ones(2)
        try:
            add(torch.ones(2, device="cuda"))
        except RuntimeError as error:
            raise ValueError("mine") from error
    """
    run = run_source(tmp_path, source)
    files = [line.split('"')[1] for line in run.stderr.splitlines() if line.startswith("  File")]
    assert files == [str(tmp_path / "script.py")] * 3
    assert (run.returncode, run.overall["kernels"], run.stderr.splitlines()[-1]) == (1, 1, "ValueError: mine")


def test_a_logged_error_and_a_threads_error_have_none_of_our_frames(tmp_path):
    source = """
        import logging, threading, torch
        def add():
            torch.ones(2, device="cuda") + torch.ones(2)
        try:
            add()
        except RuntimeError:
            logging.exception("it failed")
        threading.Thread(target=add).start()
    """
    stderr = run_source(tmp_path, source).stderr
    files = {Path(line.split('"')[1]).name for line in stderr.splitlines() if line.startswith("  File")}
    assert files == {"script.py", "threading.py"} and stderr.count("RuntimeError: Expected all") == 2


def test_a_warning_from_torchs_cpp_names_the_scripts_line_and_a_missing_triton_is_explained(tmp_path):
    source = """
        import torch
        torch.ones(2, 2, 2, device="cuda").T
        raise ModuleNotFoundError("no Triton", name="triton")
    """
    stderr = run_source(tmp_path, source).stderr
    assert "script.py:3: UserWarning: The use of `x.T`" in stderr and "need Linux" in stderr


def test_a_crash_keeps_what_was_recorded(tmp_path):
    source = """
        import os, pathlib, time, torch
        torch.ones(1, device="cuda").item()
        trace = pathlib.Path(__file__).with_name("run.jsonl")
        while not (trace.exists() and b'"Calls"' in trace.read_bytes()):
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    run = run_source(tmp_path, source)
    assert (run.returncode, run.recording.spans_begun()[0].source) == (137, "script.py:3")
    assert "the script was killed" in run.stdout


def test_a_fault_that_no_wait_reports_is_in_the_summary(tmp_path):
    run = run_source(tmp_path, 'import torch\ntorch.ones(1, device="cuda")[torch.arange(2, device="cuda")]')
    assert run.returncode == 0 and "The device faulted: index at script.py:2 failed: index 1" in run.stdout


def test_ctrl_c_ends_a_wait_and_leaves_a_summary(tmp_path):
    source = 'import torch\ntorch.cuda._sleep(10**12)\nprint("waiting", flush=True)\ntorch.cuda.synchronize()'
    (script := tmp_path / "script.py").write_text(source)
    with subprocess.Popen(
        [*COMMAND, "run", "--device", "cpu", script], stdout=subprocess.PIPE, text=True
    ) as command:
        assert command.stdout.readline() == "waiting\n"
        command.send_signal(signal.SIGINT)
        assert "the script was interrupted" in command.stdout.read()
    assert command.returncode == 130


def test_our_own_context_is_recorded_too(tmp_path, small):
    source = f"""
        from streamscope.llama import Context, load
        with Context(load({str(small)!r})) as ctx:
            for token in range(3):
                ctx.decode([token])
                ctx.get_logits_ith(-1)  # read
    """
    run = run_source(tmp_path, source)
    assert run.returncode == 0 and run.overall["kernels"] > 60
    assert (run.line("read"), 3) in [(wait["where"], wait["count"]) for wait in run.overall["waits"]]
    scene = paused(run.recording)
    for scene.page in PAGES:
        assert len(text_of(screen.draw(scene, 80, 24))) == 24


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("missing.py", None, "No such file"),
        ("a.py", "x = 1".encode("utf-16"), "UTF-16"),
        ("a.ipynb", b"{}", "nbconvert"),
    ],
)
def test_a_wrong_script_is_refused_at_once(tmp_path, capsys, name, content, phrase):
    if content:
        (tmp_path / name).write_bytes(content)
    assert main(["run", str(tmp_path / name)]) == 2
    assert phrase in capsys.readouterr().err


def test_device_cuda_with_no_gpu_is_refused():
    result = streamscope(
        "run", "--device", "cuda", ROOT / "tutorials/examples/graph.py", CUDA_VISIBLE_DEVICES=""
    )
    assert_refused(result, 1, "torch finds no GPU")


def test_on_a_gpu_the_profile_becomes_the_recording(tmp_path, monkeypatch):
    """With a double of the profiler. `make gpu-check` tries the real one."""

    class Profiler:
        def __init__(self, activities, with_stack):
            assert torch.profiler.ProfilerActivity.CUDA in activities and with_stack
            self.start = self.stop = lambda: None

        def export_chrome_trace(self, path):
            training().save(Path(path))

    monkeypatch.setattr(torch.profiler, "profile", Profiler)
    recording = Recording()
    script_process._profiled(tmp_path / "train.py", recording.extend)(True)
    recording.complete()
    assert (recording.info.model, report(recording)["overall"]["kernels"]) == ("train.py", 63)


@pytest.fixture(scope="module")
def racy(tmp_path_factory):
    source = r"""
        import torch
        x, side = torch.ones(64, 64, device="cuda"), torch.cuda.Stream()
        for i in range(40):
            with torch.cuda.nvtx.range(f"round {i}"):
                print(f"\x1b[31m[bold]{i}", (x @ x).sum().item())
        with torch.cuda.stream(side):
            x += 1
        x.cpu()
    """
    folder = tmp_path_factory.mktemp("racy")
    run_source(folder, source)
    return folder / "run.jsonl"


def test_a_long_run_forgets_its_steps_but_not_its_totals(racy, monkeypatch):
    monkeypatch.setattr(long_run, "LARGEST_RECORDING", 1500)
    run = long_run.LongRun()
    for line in racy.read_bytes().splitlines()[1:]:
        run.extend([decode(line)])
    run.recording.complete()
    kept, whole = run.report()["overall"], report(read_recording(racy))["overall"]
    assert run.recording.first_step > 20
    for name in ("kernels", "copies", "busy_ns", "races"):
        assert kept[name] == whole[name]
    ours, theirs = ([(w["where"], w["count"], w["time_ns"]) for w in each["waits"]] for each in (kept, whole))
    assert ours == theirs


def test_the_screen_shows_the_source_the_output_the_waits_and_the_race(racy):
    text = after_keys("j", paused(racy), size=(130, 36))
    assert "the order and the waits are CUDA's, the durations are not" in text
    assert "▶ Tensor." in text
    text = after_keys("e", paused(racy), size=(130, 36))
    assert "✗9 x.cpu()" in text and "␛[31m[bold]39 262144.0" in text and "wait_stream(side)" in text
    assert "writes `x` (float32[64, 64]" in text
    assert "✗" in next(line for line in text.splitlines() if "▲" in line)
    gain = r"(no gain +|gain ~\S+ \S+ +)?"  # a run that the machine disturbed has none
    assert re.search(rf"40× {gain}script.py:6  the host needs a number", after_keys("5", paused(racy)))
    scene = paused(racy)
    scene.playback.seek(scene.recording.host.waits[3].begin)
    assert "╰─ round 3 " in after_keys("", scene)


def test_every_page_of_a_script_at_any_size(racy):
    scene = paused(racy)
    for width, height in [(60, 18), (80, 24), (109, 19), (200, 50)]:
        for scene.page in PAGES:
            for scene.chosen_race in (None, 0):
                for time in (0, scene.recording.races[0].time, scene.recording.horizon):
                    scene.playback.seek(time)
                    assert len(text_of(screen.draw(scene, width, height))) == height


def test_the_screen_draws_whatever_part_of_a_script_has_arrived(racy):
    scene = paused(Recording())
    for line in racy.read_bytes().splitlines()[1:40]:
        scene.recording.add(decode(line))
        scene.playback.seek(scene.recording.horizon)
        for scene.page in PAGES:
            assert len(text_of(screen.draw(scene, 80, 24))) == 24


def test_the_live_screen(tmp_path):
    source = f"""
import os, time, torch
print("hello", torch.ones(1, device="cuda").item())
while not os.path.exists({str(tmp_path / "go")!r}):
    time.sleep(0.05)
torch.cuda._sleep(10**12)
torch.cuda.synchronize()
"""
    (script := tmp_path / "mine.py").write_text(source)
    with terminal("run", "--device", "cpu", "--trace", tmp_path / "run.jsonl", script) as live:
        live.see("CUDA modelled on this CPU")
        os.write(live.fd, b"r")
        live.see("hello 1.0")
        (tmp_path / "go").touch()
        live.see("torch.cuda.synchronize is still blocked")
        os.write(live.fd, b"q")
        assert live.ends_with() == 130 and live.is_restored
        left = live.output.rpartition(b"\x1b[?1049l")[2]
        assert b"hello 1.0" in left and b"cut short" in left and b"No race" not in left
    assert (
        json.loads(streamscope("report", tmp_path / "run.jsonl", "--json").stdout)["overall"]["kernels"] == 2
    )


@pytest.mark.parametrize(
    ("words", "passed"),
    [
        ("a.py -- -x", "a.py -- -x"),
        ("--device cpu -- a.py -- --", "a.py -- --"),
        ("a.py b -- --help --version --device", "a.py b -- --help --version --device"),
        ("tutorials/examples/graph.py", str(ROOT / "tutorials/examples/graph.py")),
        ("./tutorials/examples/copies.py", "./tutorials/examples/copies.py"),  # the user's own comes first
    ],
)
def test_which_script_is_run_and_with_what(tmp_path, monkeypatch, capsys, words, passed):
    def refuse(script, *_, **__):
        raise ValueError(" ".join([script.name, *script.arguments]) == passed)

    monkeypatch.setattr(child_process, "ScriptProcess", refuse)
    monkeypatch.chdir(tmp_path)
    Path("tutorials/examples").mkdir(parents=True)
    for name in ("a.py", "tutorials/examples/copies.py"):
        Path(name).touch()
    assert (main(["run", *words.split()]), capsys.readouterr().err) == (2, "streamscope: True\n")


def test_hidden_verdicts_stay_hidden_in_a_summary_and_in_the_list_of_waits(racy, capsys):
    verdict = report(read_recording(find_recording("default")))["verdict"]
    for name, giveaways in [(str(racy), ["needs a number"]), ("default", [verdict, "still queued", "limit"])]:
        for words in ([], ["--hide-verdicts"]):
            assert main(["replay", name, *words]) == 0
            text = " ".join(capsys.readouterr().out.split())
            assert {each in text for each in giveaways} == {not words}
    scene = paused(racy)
    scene.hides_verdicts = True
    assert "needs a number" not in after_keys("5", scene)
