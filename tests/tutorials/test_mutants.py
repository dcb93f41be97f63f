"""Each small change to a solution must fail the check, unless it is listed here as still right."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from streamscope.cli.main import main
from streamscope.compiler.worst_case import EVERYWHERE
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.tutorials.catalog import LESSONS
from streamscope.tutorials.checker.answers import read_answers
from streamscope.tutorials.checker.correctness import trials_of
from support.mutants import mutants

# By lesson: a piece of the changed line, and how many mutants with that piece pass.
STILL_RIGHT = {
    # One more program, all of which is masked.
    "residual_add": {"{512→511})": 1},
    "from_scratch": {"{512→511})": 1},
    # The same, or a masked place is multiplied by a zero, or is in a row or a column that is not stored.
    # Or Triton itself widens one factor, since the other is in fp32.
    "matrix_vector": {"{4→3})": 1, "other={": 4, "float32)→": 2},
    "fusion": {"{4→3})": 1, "other={": 6, "float32)→": 3},
    "rms_norm": {"float32)→": 1},
    "flash_attention": {"{32→31})": 1, "other={": 6},
    "decode_attention": {"other=": 3},
    "quantized_weights": {"other={": 2, "float32)→": 3},
    "tiled_matmul": {"other={": 4, "{, num_warps=4→}": 1},  # 4 is the default
    # What passes the first half of a head is in its second half, where the next store writes over it. That
    # is right on this device. On a GPU, another thread makes the second store, and it may come first.
    "rope_and_cache": {"tl.load(source + pairs{, mask": 1, "tl.store(target + pairs, x{, mask": 1},
    "why_synchronize_looks_slow": {
        "clone()→": 1
    },  # as in llama.cpp, the logits need last only until a decode
    "copies_that_block": {"batch.pin_memory().to→": 1},  # CUDA takes a small pageable source without a wait
    "reading_a_profile": {"detach()→": 1, ".float()→": 1},  # the same numbers
    "timing_a_kernel": {"strict=": 2},  # the lengths are equal
    "launch_bound": {"zeros({1→2}": 1},  # the same row is written twice
    "running_ahead": {"range({2→3})": 2, "(i {-→+} 1) % 2": 1},  # an unused third; the same remainder
    "two_streams": {"non_blocking=": 2},  # the host waits only for the upload, which still overlaps the work
    "late_errors": {"[:, {0→-1}]": 1},  # there is one column
}

# A mutant may leave the device broken, so each gets a process. A fork saves importing torch again.
PUZZLE_GRADER = """
import json, multiprocessing, sys, torch._dynamo
from streamscope.tutorials.checker.grade import grade
from streamscope.tutorials.checker.puzzles import grading
from streamscope.tutorials.checker.verdict import Request
def passes(file):
    return next(grade(Request(file, "cpu", is_puzzle=True, exercise_names=[sys.argv[1]]))).passed
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(pool.map(passes, sys.argv[2:], chunksize=1)))
"""


def puzzles_that_pass(lesson, files):
    command = [sys.executable, "-c", PUZZLE_GRADER, lesson.name, *files]
    return json.loads(subprocess.check_output(command, timeout=280))


def kernels_that_pass(files):
    """To explain a mistake takes longer than to find it, so only the last few get the whole check."""
    device = CpuDevice(threads=1)

    def has_right_results(file):
        try:
            return all(each.attempt(EVERYWHERE).is_right for each in trials_of(*read_answers(file), device))
        except ValueError:  # it does not compile, or its Python raises
            return False

    return [has_right_results(file) and main(["check", file, "--device", "cpu"]) == 0 for file in files]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning")  # Triton's, about some mutants
@pytest.mark.parametrize("lesson", LESSONS[:20], ids=lambda lesson: lesson.name)
def test_only_a_mutant_that_is_still_right_passes(lesson, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMSCOPE_CACHE", str(tmp_path))
    monkeypatch.setenv("STREAMSCOPE_CFLAGS", "-O1")  # most are built to run once
    changes, solution = {}, lesson.file("_solution.py").read_text()
    for number, (change, source) in enumerate([("unchanged", solution), *mutants(solution)]):
        (file := tmp_path / f"mutant{number}.py").write_text(source)
        changes[str(file)] = change
    passed = kernels_that_pass(changes) if lesson.is_about_kernels else puzzles_that_pass(lesson, changes)
    survivors = [change for change, has_passed in zip(changes.values(), passed, strict=True) if has_passed]
    expected = {"unchanged": 1} | STILL_RIGHT.get(lesson.name, {})
    found = Counter(next((piece for piece in expected if piece in each), each) for each in survivors)
    assert found == expected, "\n".join(survivors)
