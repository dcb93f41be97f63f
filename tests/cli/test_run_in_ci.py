"""`run` as a gate: -m, tests, --max-waits and --steps, and whose code is the user's. See docs/ci.md."""

import json
import os
import re
import subprocess
import sys
import textwrap

import psutil
import pytest

from streamscope.cli.commands import run as run_command
from streamscope.cli.main import main
from streamscope.tracing import records, script_lines
from streamscope.tracing.recording import Recording
from support import ROOT
from support.commands import streamscope
from support.devices import full_after
from support.recordings import opened
from support.terminal import terminal

PAGE = (ROOT / "docs/ci.md").read_text()
LOOP_COMMAND, TESTS_COMMAND = (line.split() for line in re.findall(r"- run: streamscope (.*)", PAGE))
MARKED_LINE, TEST = re.findall(r"```python\n(.*?)\n```", PAGE, re.DOTALL)
MODEL = """\
    import torch
    KEY = "SECRET"
    class Model(torch.nn.Sequential):
        def __init__(self):
            super().__init__(*(torch.nn.Linear(8, 8) for _ in range(24)))
        def report(self, loss):
            return loss.item()
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def said(text):
    return " ".join(text.split())


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path, {"src/pkg/__init__.py": "", "src/pkg/model.py": MODEL})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"), prepend=":")
    return tmp_path


def test_the_pages_loop_ends_in_training_with_its_spawned_workers_and_passes(project):
    source = f"""
        import multiprocessing, torch
        from pkg.model import Model
        class Batch(list): pass
        if __name__ == "__main__":
            model = Model().cuda()
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(25):  # which makes the first turn harder to find
                model(torch.ones(8, device="cuda")).sum().item()
            options = dict(num_workers=1, collate_fn=Batch, multiprocessing_context="spawn")
            try:
                for n, batch in enumerate(torch.utils.data.DataLoader(range(10**6), **options)):
                    assert type(batch) is Batch
                    [worker] = multiprocessing.active_children()
                    loss = model(torch.ones(8).pin_memory().cuda(non_blocking=True)).sum()
                    loss.backward()
                    optimizer.step()
                    {MARKED_LINE}
            finally:
                print("ended in", n, "with worker", worker.pid)
    """
    write(project, {"examples/train.py": source})
    run = streamscope(*LOOP_COMMAND)
    assert (run.returncode, run.stderr) == (0, "")
    assert not psutil.pid_exists(int(re.search(r"ended in 22 with worker (\d+)", run.stdout)[1]))
    assert run.stdout.endswith(
        "--max-waits 0 passed: at most 0 waits a step, in 21 steady steps from train.py:15.\n"
    )


TRAINING = """
import itertools, torch
model, x = torch.nn.Linear(8, 2).cuda(), torch.ones(4, 8, device="cuda")
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
def train(n_passes=1):
    for _ in range(n_passes):
        (loss := model(x).sum()).backward()
    optimizer.step()
    return loss.detach()
"""
LOOPS = {
    "a graph that trains": """
        for _ in range(3): train()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): loss = train()
        for _ in itertools.count():
            graph.replay()
            loss.item()""",
    "gradients that add up": "for _ in itertools.count(): train(4).item()",
    "a longer loop after it": """
        for _ in range(7): train().item()
        results = [model(x) for _ in range(600)]""",
    "no training": """
        for _ in itertools.count(): model(x).sum().item()""",
}


@pytest.mark.parametrize("loop", full_after(2, LOOPS))
def test_the_gate_is_about_the_loop_that_matters(project, loop):
    (project / "train.py").write_text(TRAINING + textwrap.dedent(LOOPS[loop]))
    run = streamscope("run", "--steps", "6", "--max-waits", "0", "train.py")
    assert run.returncode == 1 and "a steady step has 1 wait" in run.stderr
    n_steps = int(re.search(r"\(([\d,]+) steady steps", run.stdout)[1].replace(",", ""))
    assert n_steps > 1000 if loop == "no training" else n_steps == 6


def test_a_generation_loop_in_a_module_fails_the_gate_at_its_packages_line(project):
    source = """
        import sys, torch
        from .model import Model
        print(__name__, __package__, sys.argv, sys.path[0])
        model, x = Model().cuda(), torch.ones(8, device="cuda")
        while True:
            try:
                x = model(x).detach()
                model.report(x.argmax()), x.cpu()
            except BaseException:
                pass
    """
    write(project, {"src/pkg/__main__.py": source})
    run = streamscope("run", "--trace", "run", "--steps", 3, "--max-waits", 1, "-m", "pkg", "-m", "--steps")
    argv = [str(project / "src/pkg/__main__.py"), "-m", "--steps"]
    assert run.stdout.startswith(f"__main__ pkg {argv} {project}\n")
    assert (run.returncode, run.stderr) == (
        1,
        "streamscope: a steady step has 2 waits, and --max-waits is 1.\n",
    )
    assert "src/pkg/model.py:7  return loss.item()" in run.stdout
    assert opened(project / "run").cut_because is None
    assert not re.search(f"SECRET|{project}", (project / "run").read_text())


@pytest.mark.full
def test_steps_ends_a_script_behind_the_screen_though_a_thread_goes_on(project):
    source = """
        import threading, torch
        threading.Thread(target=threading.Event().wait).start()
        x = torch.eye(4, device="cuda")
        while True:
            x = x @ x
            for layer in range(310):
                x = x @ x
            print("turn", x.sum().item())
    """
    write(project, {"a.py": source})
    with terminal("run", "--steps", 4, "--trace", "run", "a.py") as live:
        live.see("CUDA modelled on this CPU")
        live.wait(lambda: not psutil.Process(live.process.pid).children())
        os.write(live.fd, b"q")
        assert live.ends_with() == 0
        left = live.output.rpartition(b"\x1b[?1049l")[2].decode()
    assert (left.count("turn 4.0"), "Traceback" in left, "No race was found" in left) == (5, False, True)
    assert opened(project / "run").cut_because is None


RACE = """
    import torch
    def race():
        x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
        with torch.cuda.stream(side):
            torch.nn.ReLU(inplace=True)(x)
"""


def test_the_pages_tests_pass_and_a_race_names_its_test_and_the_librarys_line(project):
    racy = """
        import pytest
        @pytest.mark.parametrize("n", [0, 1, 2])
        def test_streams(n, capfd):
            print("captured")
            assert capfd.readouterr().out == "captured\\n"
            if n == 1:
                race()
    """
    source = f"{textwrap.dedent(RACE)}from pkg.model import Model\n{TEST}{textwrap.dedent(racy)}"
    write(project, {"tests/test_a.py": source})
    with terminal(*TESTS_COMMAND, "--color=no") as live:  # which gets no screen
        assert live.ends_with() == 1
    text = said(live.output.decode())
    assert "4 passed" in text and "\x1b[?1049h" not in text and "captured" not in text
    assert re.search(
        r"In tests/test_a.py::test_streams\[1\]: .* at tests/test_a.py:6 \(in torch/nn/functional.py:\d+\)",
        text,
    )


def test_a_forbidden_wait_fails_its_test_and_a_fault_ends_the_tests(project):
    source = """
        import torch
        def test_waits():
            key = "SECRET"
            x = torch.ones(1, device="cuda")
            torch.cuda.set_sync_debug_mode("error")
            x.item()
        def test_faults():
            torch.ones(1, device="cuda")[torch.arange(2, device="cuda")]
        def test_later(): pass
    """
    write(project, {"test_a.py": source})
    run = streamscope("run", "--trace", "run", "-m", "pytest")
    assert run.returncode == 1 and "1 failed, 1 passed" in run.stdout and "emulator" not in run.stdout
    assert "called a synchronizing CUDA" in run.stdout and "faulted in test_a.py::test_faults" in run.stdout
    assert "SECRET" in run.stdout and "SECRET" not in (project / "run").read_text()


def test_xdist_is_refused_with_the_way_out(project):
    run = streamscope("run", "-m", "pytest", "-n", 2)
    assert run.returncode == 1 and "Add -n 0" in run.stderr


@pytest.mark.full
def test_under_unittest_a_warning_and_a_race_on_a_librarys_own_thread(project):
    source = """
        import threading, unittest, torch
        class Case(unittest.TestCase):
            def test_freed(self):
                x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    torch.nn.ReLU()(x)
                del x
                torch.ones(8, device="cuda")
            def test_thread(self):
                with torch.cuda.stream(torch.cuda.Stream()):
                    x = torch.ones(8, device="cuda")
                (thread := threading.Thread(target=torch.nn.ReLU(inplace=True), args=[x])).start()
                thread.join()
    """
    write(project, {"test_a.py": source})
    run = streamscope("run", "-m", "unittest")
    assert (run.returncode, run.stderr.split()[-1]) == (1, "OK")
    race, _, warning = said(run.stdout).partition("1 warning")
    assert "In test_a.Case.test_thread: " in race and "relu_ at torch/nn/functional.py:" in race
    assert "In test_a.Case.test_freed: " in warning and "test_a.py:8 (in torch/nn/functional.py:" in warning


def test_a_module_that_cannot_run_is_pythons_own_error(project):
    code = (
        "from streamscope.cli.script_process import *; run_script(pipe.Script('pkg', [], True, 'cpu', None))"
    )
    ours, theirs = (
        subprocess.run([sys.executable, *words], capture_output=True)
        for words in (["-c", code], ["-m", "pkg"])
    )
    assert (ours.returncode, ours.stderr) == (1, theirs.stderr) and b"cannot be directly" in ours.stderr


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--steps 0 -m a", "--steps must be 1 or more"),
        ("--max-waits -1 -m a", "--max-waits must be 0 or more"),
        ("--max-waits 0 --device cuda -m a", "needs --device cpu"),
        ("--steps 2 -m pytest", "would end a test"),
    ],
)
def test_what_cannot_be_checked_is_refused(capsys, words, phrase):
    assert main(["run", *words.split()]) == 2
    assert phrase in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "exit_code", "phrase"),
    [
        (records.Note(""), 0, "no loop"),
        (records.Note(""), 7, "did not end well"),
        (records.CutShort("it left at once"), 0, "did not end well"),
        (records.Fault(0, "", records.Place(0, 0), True), 0, "did not end well"),
    ],
)
def test_the_gate_does_not_pass_with_nothing_to_count(record, exit_code, phrase):
    failure = run_command._gate(Recording([records.StepBegan(0), record]), 5, exit_code)
    assert failure.exit_code == (exit_code or 1) and phrase in failure.message


VENV = "home/project/.venv/lib/site-packages"


@pytest.mark.parametrize(
    ("path", "own", "library"),
    [
        ("home/project/examples/tools/a.py", "tools/a.py", ""),
        ("home/project/src/pkg/a.py", "src/pkg/a.py", ""),
        ("home/private/pkg/a.py", "pkg/a.py", ""),
        ("home/private/train.py", ".../train.py", ""),  # the script has that name
        (f"{VENV}/built/a.py", "built/a.py", ""),
        (f"{VENV}/named/a.py", "named/a.py", ""),
        (f"{VENV}/fetched/a.py", "", "fetched/a.py"),
        ("home/project/examples/target/lib/a.py", "", "lib/a.py"),
        ("home/project/examples/hf/modules/transformers_modules/org/a.py", "", "a.py"),
        ("home/.cache/torch/hub/repo/a.py", "", "a.py"),
        ("home/project/.venv/bin/tool", "", "tool"),
    ],
)
def test_whose_code_a_file_is(tmp_path, monkeypatch, path, own, library):
    script, project = "home/project/examples/train.py", tmp_path / "home/project"
    files = dict.fromkeys([path, script, "home/private/pkg/__init__.py"], "")
    files["home/project/examples/target/lib-1.dist-info/RECORD"] = ""
    for name, source in [("built", project), ("fetched", tmp_path / "feedstock")]:
        files[f"{VENV}/{name}-1.dist-info/RECORD"] = f"{name}/a.py,,"
        files[f"{VENV}/{name}-1.dist-info/direct_url.json"] = json.dumps({"url": source.as_uri()})
    write(tmp_path, files)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(script_lines, "_STARTED_IN", project)
    monkeypatch.setattr(sys, "path", [*sys.path, str(project / "examples/target")])
    lines = script_lines.ScriptLines(tmp_path / script, lambda *_: None)
    lines.package = "named"
    code = compile("found = lines.locate()", tmp_path / path, "exec")
    exec(compile("exec(code)", tmp_path / script, "exec"), names := {"code": code, "lines": lines})
    assert names["found"] == (f"{own or 'train.py'}:1", library and f"{library}:1")
