"""What only the cpu device's ring has to get right."""

import ctypes
import gc
import random
import threading
import weakref

import pytest
import torch

from streamscope.kernels.add import add, add_kernel
from streamscope.kernels.tiles import TILES
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label, Launch
from support.devices import held_up, on
from support.recordings import recorded

RING_SIZE = 1024


def adding(device, x, delta):
    return device.bind(add(Label("add"), x, delta, TILES["cpu"]))


def test_a_full_ring_blocks_the_enqueue_and_loses_nothing(device):
    x, stream = torch.zeros(3), device.stream()
    increment = adding(device, x, torch.ones(3))
    with held_up(stream):
        stream.enqueue(*[increment] * (RING_SIZE - 1))  # the gate holds one place
        host = threading.Thread(target=stream.enqueue, args=[increment] * 2000)
        host.start()
        host.join(0.1)
        assert host.is_alive()
        assert (device.library.stream_submitted(stream.backend.ring), x[0]) == (RING_SIZE, 0)
    host.join()
    stream.synchronize()
    assert x.tolist() == [RING_SIZE - 1 + 2000] * 3


def test_a_queued_copy_or_wait_keeps_alive_what_it_uses(device):
    stream, other, source = device.stream(), device.stream(), torch.ones(3)
    used = [weakref.ref(other), weakref.ref(source)]
    with held_up(stream):
        stream.wait_event(other.record())
        stream.copy("out", torch.zeros(3), source)
        del other, source
        gc.collect()
        assert all(each() is not None for each in used)
    stream.synchronize()
    gc.collect()
    assert [each() for each in used] == [None, None]


def test_the_ring_is_drained_without_the_gil(device):
    x, ones, stream = torch.zeros(3), torch.ones(3), device.stream()
    keeping_the_gil = ctypes.PyDLL(device.library._name)
    graph = device.capture([adding(device, x, ones)] * 100)
    keeping_the_gil.stream_enqueue(stream.backend.ring, graph.executable, 100)
    keeping_the_gil.stream_wait(stream.backend.ring, ctypes.c_uint64(100))
    assert x.tolist() == [100] * 3


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_every_program_runs_once_and_no_command_overlaps_the_next(workers):
    """The commands overlap in memory at odd offsets, so a skipped, repeated or early program shows."""
    device, chance = CpuDevice(workers), random.Random(workers)
    x, ones = torch.zeros(9000), torch.ones(9000)
    expected, stream = x.clone().numpy(), device.stream()
    parts = [slice(start, start + chance.randint(1, 8000)) for start in chance.sample(range(1000), 20)]
    commands = [(adding(device, x[part], ones[part]), part) for part in parts]
    for _ in range(20_000):
        command, part = chance.choice(commands)
        stream.enqueue(command)
        expected[part] += 1
        if chance.random() < 0.01:
            stream.synchronize()
            assert (x.numpy() == expected).all()
    stream.synchronize()
    assert (x.numpy() == expected).all()


def test_a_long_run_without_a_wait_loses_no_timestamp(device):
    x, count = torch.zeros(3), 70_000  # more than the ring's log holds
    with recorded(device) as recording:
        stream, increment = device.stream(), adding(device, x, torch.ones(3))
        for _ in range(count):
            stream.enqueue(increment)
        stream.synchronize()
    assert len(recording.tracks[0].ends) == count


@on("cpu-checked")
def test_a_stray_access_is_reported_at_the_next_wait(device):
    memory, later, stream = torch.zeros(16), torch.ones(3), device.stream()
    stray = Launch(Label("too long"), add_kernel, (1,), (memory[:8], torch.ones(16), 9), {"BLOCK": 16})
    stream.enqueue(adding(device, later, later), device.bind(stray), adding(device, later, later))
    with pytest.raises(
        KernelFaultError, match=r"add_kernel \(too long\) faulted at add.py:\d+: a load outside x_ptr"
    ):
        stream.synchronize()
    assert (memory.count_nonzero(), later[0]) == (0, 2)
