"""`run` and the puzzles need only torch: no Triton, no C compiler, and nothing that only Linux has."""

import json
import re

import pytest

from streamscope.common.host_limits import NEEDS_LINUX
from support.answers import solution, write_changed
from support.commands import NOT_LINUX, assert_refused, streamscope
from support.scripts import run_source


def test_a_script_runs_and_is_checked(tmp_path):
    source = """
        import importlib.util, torch
        from torch import cuda
        assert importlib.util.find_spec("triton") is None
        assert 0 < cuda.mem_get_info()[0] <= cuda.get_device_properties().total_memory
        x, side = torch.ones(1 << 16, device="cuda"), cuda.Stream()
        with cuda.graph(graph := cuda.CUDAGraph()):
            y = (x + 1) * 2 + 1
        graph.replay()
        print(y.sum().item())  # waits
        host = torch.zeros(1 << 16, pin_memory=True)
        host.copy_(y, non_blocking=True)
        memoryview(host.numpy())[0]
        cuda.synchronize()
        x.add_(1)  # writes
        with side:
            x.sum()  # reads
        import triton.language
    """
    run = run_source(tmp_path, source, **NOT_LINUX)
    assert (run.returncode, run.stdout.split()[0]) == (1, str(5.0 * (1 << 16)))
    assert run.stderr.endswith(f"No module named 'triton'\n{NEEDS_LINUX}\n")
    assert run.line("waits") in [wait["where"] for wait in run.overall["waits"]]
    said = " ".join(run.stdout.split())
    assert re.search(f"at {run.line('writes')} writes `x`.* at {run.line('reads')} reads it", said)
    assert re.search("Code that we cannot see into .*used `host`", said)


@pytest.mark.full
def test_puzzles_are_graded_and_a_kernel_says_what_it_needs(tmp_path):
    write_changed(
        early := tmp_path / "early.py", "why_synchronize_looks_slow", "self.stream.synchronize()", "0"
    )
    (unknown := tmp_path / "unknown.py").write_text("def misspelled(): pass")
    files = solution("two_streams"), early, unknown, solution("residual_add")
    verdicts = json.loads(streamscope("check", "--json", *files, **NOT_LINUX).stdout)
    expected = ["Passed.", "A race", "answers no puzzle", NEEDS_LINUX]
    assert all(text in each["message"] for text, each in zip(expected, verdicts, strict=True)), verdicts
    assert_refused(streamscope("generate", "Hi", **NOT_LINUX), 1, NEEDS_LINUX)


@pytest.mark.full
def test_a_puzzle_of_an_instructor_is_graded(tmp_path):
    (exercise := tmp_path / "exercise.py").write_text(
        "import torch\nFUNCTION, SIZES, MOST_WAITS = 'total', [3], 0\n"
        "arguments, reference = lambda n: {'x': torch.ones(n)}, lambda x: x.sum()"
    )
    (answer := tmp_path / "answer.py").write_text("def total(x): return x.sum().item()")
    result = streamscope("check", "--exercise", exercise, answer, **NOT_LINUX)
    assert_refused(result, 1, "answer.py:1: Tensor.item waits")


def test_only_a_triton_launch_needs_a_c_compiler(tmp_path):
    source = """
        import sys, torch, triton, triton.language as tl
        @triton.jit
        def clear(x):
            tl.store(x, 0)
        print((x := torch.ones(3, device="cuda")).sum().item(), "streamscope.compiler" in sys.modules)
        clear[(1,)](x)
    """
    run = run_source(tmp_path, source, CC="no-such-compiler")
    assert (run.returncode, run.stdout.split()[:2]) == (1, ["3.0", "False"])
    assert "needs a C compiler" in run.stderr
