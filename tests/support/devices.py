"""Runs things on any device, through the runtime's interface alone."""

import ctypes
import threading
from contextlib import contextmanager

import pytest
import torch

from streamscope.runtime.cpu.native import Command
from streamscope.runtime.cuda.backend import CudaBackend
from streamscope.runtime.operations import Operation
from streamscope.runtime.stream import Stream
from streamscope.tracing.records import OpInfo

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
ALL = ["cpu", "interpreter", "cuda-double", GPU]
ASYNCHRONOUS = ["cpu", "cuda-double", GPU]
GPU_TILES = "cpu-as-sm_90"  # a GPU's tile sizes on `cpu`, bounds-checked, with the programs shuffled

_SLEEP_CYCLES = 2_000_000_000  # about a second
_GATE_TIMEOUT_S = 60


def on(*names):
    """Run a test on these devices."""
    return pytest.mark.parametrize("device", names, indirect=True)


def full(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def full_after(n_quick, cases):
    """These cases. Only `make test-full` runs more than the first few."""
    return [case if index < n_quick else full(case) for index, case in enumerate(cases)]


def seeded_doubles(n_quick, n_in_all):
    """The double, under that many schedules."""
    return full_after(n_quick, [f"cuda-double-seed-{seed}" for seed in range(n_in_all)])


def streams_made(monkeypatch):
    """A list that gets each stream that is made from now on."""
    made, real_init = [], Stream.__init__

    def init(stream, *arguments, **options):
        real_init(stream, *arguments, **options)
        made.append(stream)

    monkeypatch.setattr(Stream, "__init__", init)
    return made


def run(device, *launches):
    stream = device.stream()
    stream.enqueue(*map(device.bind, launches))
    stream.synchronize()


def download(device, tensor):
    buffer, stream = device.host_buffer(tuple(tensor.shape), tensor.dtype), device.stream()
    stream.copy("result", buffer, tensor)
    stream.synchronize()
    return buffer.tensor


def poisoned(device, shape, dtype):
    """An output in which any element that a kernel skips will show."""
    return device.upload(torch.full(shape, torch.nan), dtype)


@contextmanager
def held_up(stream):
    """Keep a stream from running what is enqueued inside this block. Yields the function that lets it go.

    On CUDA the hold is a bounded sleep, which ends by itself: one that the host had to end could deadlock.
    """
    info = OpInfo("kernel", "gate")
    index = stream.tracer.index_of(info)
    if isinstance(stream.backend, CudaBackend):
        stream.enqueue(Operation(info, index, lambda: torch.cuda._sleep(_SLEEP_CYCLES), None))
        yield lambda: None
        return
    opened = threading.Event()

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    def gate(args, program_id, grid):
        opened.wait(_GATE_TIMEOUT_S)

    stream.enqueue(Operation(info, index, Command.of(gate, (ctypes.c_uint64 * 1)()), None))
    passed = stream.record()
    try:
        yield opened.set
    finally:
        opened.set()
        stream.backend.wait_for(passed.place.n_ops)  # not `synchronize`, which would report a fault
