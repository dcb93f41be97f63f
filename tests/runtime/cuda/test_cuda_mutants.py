"""With any one wait or guard taken out of the CUDA path, some test on it fails."""

import gc
import inspect
import runpy
from functools import cache

import pytest

from streamscope.llama import pipeline, sampling, transfers
from streamscope.runtime import stream
from streamscope.runtime.cuda import backend, clock, current, device, graphs, timing
from streamscope.runtime.devices import open_device
from support import ROOT
from support.cuda_double import cuda_double
from support.cuda_mutants import applied, mutants_of
from support.devices import streams_made
from support.recordings import every_recording_checked

pytestmark = pytest.mark.full

SCHEDULES = [None, *range(8)]
HARMLESS = (
    "CudaDevice.times_kernels_in_graphs",  # its copy is within the device, which never blocks
    # The double holds what it has queued, as torch does. Only `cpu` needs these, and tests them.
    *("Stream.copy: no keep_alive", "Stream.wait_event: no keep_alive", "Stream._fault"),
    "measure_event_cost",  # it times an idle stream, and no result depends on the order there
    "marks_work: not inside",  # the trial works on any stream
    *(
        f"EventTimer.{each}.record on the current"
        for each in ("time: start", "time: end", "time_marked: done")
    ),  # it is
)

MODULES = (backend, clock, current, device, graphs, timing, stream, pipeline, sampling, transfers)
MUTANTS = [each for module in MODULES for each in mutants_of(module) if not str(each).startswith(HARMLESS)]


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Some of the tests collect garbage, and each time that would walk all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _nothing_impossible_is_recorded():
    """In place of conftest's: here a mutant may record anything, and `fails` does the checking."""


def runs_on_the_double(test):
    marks = [mark.args for mark in getattr(test, "pytestmark", [])]
    return len(marks) == 1 and marks[0][0] == "device" and "cuda-double" in marks[0][1]


@cache
def candidates(with_model):
    files = [ROOT / "tests/runtime" / name for name in ("test_device_contract.py", "cuda/test_cuda_rules.py")]
    tests = [test for file in files for test in runpy.run_path(str(file)).values()]
    return [
        test
        for test in tests
        if inspect.isfunction(test)
        and runs_on_the_double(test)
        and set(inspect.signature(test).parameters) <= {"device", "small", "streams"}
        and with_model == ("small" in inspect.signature(test).parameters)
    ]


def fails(test, seed, *fixtures):
    try:
        with pytest.MonkeyPatch.context() as patch, every_recording_checked(patch), cuda_double(seed=seed):
            streams = [streams_made(patch)] if "streams" in inspect.signature(test).parameters else []
            test(open_device("cuda"), *fixtures, *streams)
    except (AssertionError, RuntimeError, ValueError, UserWarning):
        return True
    return False


def needs_a_model(mutant):
    return mutant.module in (pipeline, sampling, transfers)


@pytest.mark.parametrize("mutant", MUTANTS, ids=str)
def test_taking_it_out_fails_a_test(mutant, request):
    fixtures = [request.getfixturevalue("small")] if needs_a_model(mutant) else []
    for seed in SCHEDULES:
        for test in candidates(with_model=bool(fixtures)):
            with applied(mutant):
                is_caught = fails(test, seed, *fixtures)
            if is_caught and not fails(test, seed, *fixtures):
                return
    pytest.fail("every test passes without it")


def test_the_waits_were_found():
    assert {mutant.module for mutant in MUTANTS} == set(MODULES)
