"""The double bites: with any one wait or guard taken out of the CUDA path, some test on it fails."""

import gc
import inspect

import pytest
import test_cuda_rules
import test_device_contract

from streamscope.llama import pipeline, staging
from streamscope.runtime import stream
from streamscope.runtime.cuda import device, graphs, timing
from streamscope.runtime.devices import open_device
from support.cuda_double import cuda_double
from support.cuda_mutants import applied, replacing, without_each_wait
from support.devices import full
from support.recordings import every_recording_checked

SCHEDULES = [None, *range(8)]
OVERRIDDEN_ON_CUDA = ["Stream._block_until_empty"]

WAITS = [
    mutant
    for module in (device, graphs, timing, stream, pipeline, staging)
    for mutant in without_each_wait(module)
    if mutant.function not in OVERRIDDEN_ON_CUDA
]
GUARDS = [
    replacing(*each)
    for each in [
        (device, "CudaStream._launching", ", torch.cuda.stream(self._stream)", ""),
        (device, "CudaStream._prepare_copy", "non_blocking=True", "non_blocking=False"),
        (device, "CudaStream._prepare_wait", "self._stream.wait_event", "id"),
        (device, "CudaStream._record", "record(self._stream)", "record()"),
        (device, "CudaDevice.__init__", "priority=-1)  #", "priority=0)  #"),
        (device, "CudaDevice.__init__", "priority=-1))", "priority=0))"),
        (device, "CudaDevice.empty", ", torch.cuda.stream(self._setup_stream)", ""),
        (device, "CudaDevice.fill", "torch.cuda.stream(self._setup_stream)", "suppress()"),
        (device, "CudaDevice.warm_up", "torch.cuda.stream(self._setup_stream)", "suppress()"),
        (device, "CudaDevice.host_buffer", "pin_memory=pinned", "pin_memory=False"),
        (graphs, "capture", '"thread_local"', '"global"'),
        (graphs, "capture", " _without_garbage_collection(),", ""),
        (graphs, "capture", ", torch.cuda.stream(stream)", ""),
        (graphs, "capture", ', warnings.catch_warnings(action="ignore")', ""),
        (graphs, "GraphTimedByKernel.replay_timed", "self._spare.pop()", "self._spare[-1]"),
        (timing, "timing_event", "external=in_graph", "external=False"),
        (timing, "EventTimer.time", "spare.pop()", "spare[-1]"),
        (timing, "EventTimer.time_marked", "done.record(self._stream)", "pass"),
        (timing, "EventTimer.collect", " and self._unread[0].done.query()", ""),
        (
            stream,
            "Stream._retain",
            "extend(operations)",
            "extend([Operation(o.info, 0, 0, 0) for o in operations])",
        ),
        (pipeline, "_taking", "stage.taken = reader.record()", "pass"),
        (pipeline, "Pipeline.record", "self.stages[-1].taken or ", ""),
        (staging, "Slots.acquire", "slot.guard and not slot.guard.query()", "False"),
    ]
]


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


def candidates(with_model):
    tests = [test for module in (test_device_contract, test_cuda_rules) for test in vars(module).values()]
    parameters = ["device", "small"] if with_model else ["device"]
    return [
        test
        for test in tests
        if inspect.isfunction(test)
        and runs_on_the_double(test)
        and list(inspect.signature(test).parameters) == parameters
    ]


def fails(test, seed, *fixtures):
    try:
        with pytest.MonkeyPatch.context() as patch, every_recording_checked(patch), cuda_double(seed=seed):
            test(open_device("cuda"), *fixtures)
    except (AssertionError, RuntimeError, ValueError, UserWarning):
        return True
    return False


def needs_a_model(mutant):
    return mutant.module in (pipeline, staging)


@pytest.mark.parametrize("mutant", [full(m) if needs_a_model(m) else m for m in WAITS + GUARDS], ids=str)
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
    assert {mutant.module for mutant in WAITS} == {device, graphs, timing, stream, pipeline, staging}
