"""`check` around the verdict: a class's files, an instructor's exercise, ticks and `--watch`."""

import json
import re
import subprocess
import sys
from itertools import takewhile

import psutil
import pytest

from streamscope.cli.main import main
from streamscope.tutorials.catalog import ROOT, find_lesson
from support.answers import solution, write_changed
from support.commands import streamscope

SOFTMAX = """
import triton
import triton.language as tl

@triton.jit
def kernel(out_ptr, x_ptr, width, BLOCK: tl.constexpr):
    offs, start = tl.arange(0, BLOCK), tl.program_id(0) * width
    x = tl.load(x_ptr + start + offs, mask=offs < width, other=float("-inf"))
    weights = tl.exp(x - tl.max(x))
    tl.store(out_ptr + start + offs, weights / tl.sum(weights), mask=offs < width)

def softmax(out, x):
    kernel[(len(x),)](out, x, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
"""


@pytest.fixture(autouse=True)
def _in_a_new_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def homework(function, tmp_path):
    """As the instructors' page gives it."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "instructors.md").read_text(), re.DOTALL)
    (tmp_path / "homework.py").write_text(next(each for each in blocks if f'FUNCTION = "{function}"' in each))
    return ["--exercise", "homework.py", "--device", "cpu"]


def test_one_files_crash_or_hang_spoils_no_other(tmp_path):
    right = find_lesson("residual_add").file("_solution.py").read_text()
    files = {
        "crash.py": (right + "import ctypes; ctypes.string_at(0)", "crashed (Segmentation fault)"),
        "exit.py": (right + "import os; print('[]', flush=True); os._exit(0)", "ended the check"),
        "windows.py": ("\ufeff" + right.replace("\n", "\r\n"), "Passed."),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_bytes(text.encode())
    write_changed(tmp_path / "puzzle.py", "hidden_waits", ending="_starter.py")
    result = streamscope("check", *files, "puzzle.py", "missing.py", "--json", "--device", "cpu")
    rows = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (1, "")
    assert [(row.pop("file"), row.pop("exercise"), row.pop("passed"), *row) for row in map(dict, rows)] == [
        ("crash.py", "residual_add", False, "message"),
        ("exit.py", "residual_add", False, "message"),
        ("windows.py", "residual_add", True, "message"),
        ("puzzle.py", "hidden_waits", False, "message"),
        ("missing.py", None, False, "message"),
    ]
    phrases = [phrase for _, phrase in files.values()] + ["waits, because", "No such file"]
    assert [row for row, phrase in zip(rows, phrases, strict=True) if phrase not in row["message"]] == []
    assert not (tmp_path / "state").exists()  # grading a class ticks nothing


@pytest.mark.full
def test_each_exercise_of_a_file_gets_its_own_verdict(tmp_path, capsys):
    """The first puzzle breaks the device, and the first kernel's function cannot be called."""
    parts = [("late_errors", "starter"), ("reading_a_profile", "solution"), ("rms_norm", "solution")]
    source = "".join(find_lesson(name).file(f"_{kind}.py").read_text() for name, kind in parts)
    (file := tmp_path / "all.py").write_text(source + "def residual_add(): ...")
    assert main(["check", str(file), "--device", "cpu"]) == 2
    out, err = capsys.readouterr()
    assert re.findall(r"^(\w+)  all.py  (\w+)", out, re.MULTILINE) == [
        ("FAILED", "residual_add"),
        ("passed", "rms_norm"),
        ("FAILED", "late_errors"),
        ("passed", "reading_a_profile"),
    ]
    assert "must be a plain function" in err and "device-side assert" in err
    assert str(tmp_path) not in out + err
    assert {each.name for each in tmp_path.glob("state/*/solved/*")} == {"rms_norm", "reading_a_profile"}


def test_a_file_that_never_ends_is_stopped(tmp_path, capsys):
    (tmp_path / "a.py").write_text("def round_trip(): ...\nwhile True: pass")
    assert main(["check", "a.py", "a.py", "--timeout", "0.5"]) == 1
    assert (
        capsys.readouterr().out.count("FAILED  a.py  copies_that_block\n        a.py was still running") == 2
    )


def test_an_instructors_kernel_exercise(tmp_path, capsys):
    options = homework("softmax", tmp_path)
    for source, code, phrase in [
        (SOFTMAX, 0, "Passed."),
        (SOFTMAX.replace('float("-inf")', "0.0"), 1, "off by one factor"),
        (SOFTMAX.replace("def softmax", "def mine"), 2, "must define softmax"),
    ]:
        (tmp_path / f"answer{code}.py").write_text(source)
        assert main(["check", f"answer{code}.py", *options]) == code
        assert phrase in "".join(capsys.readouterr())


def test_an_instructors_puzzle(tmp_path):
    answers = {"right.py": "(x * (x > limit)).sum() / (x > limit).sum()", "waits.py": "x[x > limit].mean()"}
    for name, value in answers.items():
        (tmp_path / name).write_text(f"def mean_above(x, limit):\n    return {value}\n")
    right, waits = json.loads(
        streamscope("check", *answers, "--json", *homework("mean_above", tmp_path)).stdout
    )
    assert right == {"file": "right.py", "exercise": "mean_above", "passed": True, "message": "Passed."}
    assert "waits.py:2" in waits["message"] and "depends on the data" in waits["message"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("SIZES =", "CASES =", "must define SIZES"),
        ("out[:] =", "return", "must write its result into an argument"),
        ('"x":', '"y":', "the keys out, x"),
        ("x.softmax(", "x.sofmax(", "AttributeError"),
    ],
)
def test_a_mistake_in_the_exercise_is_not_blamed_on_students(tmp_path, capsys, old, new, cause):
    options, file = homework("softmax", tmp_path), tmp_path / "homework.py"
    file.write_text(file.read_text().replace(old, new))
    assert main(["check", "a.py", "b.py", "--json", *options]) == 2
    out, err = capsys.readouterr()
    assert (out, "homework.py" in err, cause in err) == ("", True, True), err


def test_only_a_learners_own_right_answer_gets_a_tick(tmp_path, capsys):
    def solved_after(file):
        main(["check", str(file), "--device", "cpu"])
        main(["learn"])
        return re.findall(r"(\w+)  +.*\(solved\)", capsys.readouterr().out)

    write_changed(tmp_path / "wrong.py", "residual_add", ending="_starter.py")
    write_changed(tmp_path / "right.py", "residual_add")
    assert [solved_after(each) for each in (solution("residual_add"), "wrong.py", "right.py")] == [
        [],
        [],
        ["10"],
    ]


def test_watch_checks_again_after_each_save(tmp_path):
    write_changed(file := tmp_path / "mine.py", "hidden_waits", ending="_starter.py")
    command = [sys.executable, "-m", "streamscope.cli", "check", "--watch", file]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        try:
            first = "".join(takewhile(lambda line: "next save" not in line, process.stdout))
            write_changed(tmp_path / "new", "hidden_waits")
            (tmp_path / "new").replace(file)
            second = "".join(takewhile(lambda line: "next save" not in line, process.stdout))
        finally:
            process.kill()
    assert (
        "waits, because" in first
        and "Passed.\nSolved: 1 of 27. Next: streamscope learn launch_bound" in second
    )


def test_an_endless_answer_ends_when_check_is_killed(tmp_path):
    source = "import os\nprint(os.getpid(), flush=True)\nwhile True: pass\ndef accept_guesses(): pass\n"
    (tmp_path / "mine.py").write_text(source)
    command = [sys.executable, "-m", "streamscope.cli", "check", tmp_path / "mine.py"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        grader = psutil.Process(int(process.stderr.readline()))
        process.kill()
    assert psutil.wait_procs([grader], timeout=100)[1] == []
