"""The `cpu` device. Its streams are the ring in stream.c; this file only hands commands to it."""

import atexit
import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from streamscope.runtime.cpu.build import Builder
from streamscope.runtime.cpu.native import Command, Commands, load_stream_library, words
from streamscope.runtime.cpu.programs import Programs
from streamscope.runtime.errors import DeviceUnavailableError, KernelFaultError
from streamscope.runtime.interface import Device, Event, Graph, Operation, Stream
from streamscope.runtime.launch import Launch
from streamscope.tracing.tracer import Times


class CpuGraph(Graph[Commands]):
    """The commands side by side in one array, which C enqueues without returning to Python."""

    def __init__(self, kernels: Sequence[Operation[Commands]]) -> None:
        super().__init__(kernels)
        self.commands = (Command * len(kernels))(*(kernel.native[0] for kernel in kernels))


class CpuStream(Stream[Commands]):
    def __init__(self, device: "CpuDevice", workers: int) -> None:
        self._c = device.library
        self.handle: int = self._c.stream_open(workers)
        if not self.handle:
            raise DeviceUnavailableError(f"could not start {workers} worker threads: ask for fewer")
        self._address = ctypes.c_void_p(self.handle)
        self._times_read = 0
        super().__init__(device)
        # The workers must finish before the memory of what is still queued is freed.
        weakref.finalize(self, _close, self._c, self.handle, self._in_flight).atexit = False
        _open_streams.add(self)

    def _submit(self, native: Commands) -> None:
        self._c.stream_enqueue(self._address, native, 1)

    def _submit_graph(self, graph: CpuGraph) -> None:
        self._c.stream_enqueue(self._address, graph.commands, len(graph.commands))

    def _prepare_copy(self, to: torch.Tensor, source: torch.Tensor) -> Commands:
        return Command.of(self._c.copy_program, words(to.data_ptr(), source.data_ptr(), to.nbytes))

    def _after_pageable_copy(self) -> None:
        # Modelled: to a CPU all memory is alike, but CUDA makes the host wait here.
        self.synchronize()

    def _prepare_wait(self, event: Event) -> Commands:
        assert isinstance(event.stream, CpuStream)
        return Command.of(self._c.wait_program, words(event.stream.handle, event.native))

    def _record(self) -> int:
        return int(self._c.stream_submitted(self.handle))

    def _query(self, event: Event) -> bool:
        is_complete: bool = self._c.stream_completed(self.handle) >= event.native
        self._report_fault()
        return is_complete

    def _block_until(self, event: Event) -> None:
        self._c.stream_wait(self.handle, event.native)
        self._report_fault()

    def _report_fault(self) -> None:
        number = ctypes.c_uint64()
        if fault := self._c.stream_fault(self.handle, number):
            culprit = self._in_flight[number.value - self._record()].info
            raise KernelFaultError(f"{culprit.kernel} ({culprit.name}) faulted at {fault.decode()}")

    def _read_times(self) -> Times:
        count = self._c.stream_completed(self.handle) - self._times_read
        starts, ends = (ctypes.c_int64 * count)(), (ctypes.c_int64 * count)()
        self._c.stream_times(self.handle, self._times_read, count, starts, ends)
        self._times_read += count
        return Times(starts[:], ends[:])


def _close(library: ctypes.CDLL, handle: int, _in_flight: object) -> None:
    library.stream_close(handle)


_open_streams: weakref.WeakSet[CpuStream] = weakref.WeakSet()


@atexit.register
def _drain_open_streams() -> None:
    """Without closing any: one may yet have to wait for another."""
    for stream in _open_streams:
        stream._c.stream_wait(stream.handle, stream._record())


class CpuDevice(Device[Commands]):
    """`checked` builds kernels that test every access against its tensor's extent."""

    kind = "cpu"

    def __init__(self, threads: int | None = None, *, checked: bool = False) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        super().__init__()
        self.workers = threads or physical_cores()
        self.description = f"cpu, {self.workers} worker{'s' if self.workers > 1 else ''}"
        builder = Builder()
        self.library = load_stream_library(builder)
        self._programs = Programs(builder, checked=checked)

    def stream(self) -> CpuStream:
        return CpuStream(self, self.workers)

    def capture(self, kernels: Sequence[Operation[Commands]]) -> CpuGraph:
        return CpuGraph(kernels)

    def _prepare_kernel(self, launch: Launch) -> Commands:
        return self._programs.command(launch)


def physical_cores() -> int:
    """The cores that this process may use. A core's second hardware thread adds no memory bandwidth."""
    allowed = os.sched_getaffinity(0)
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in allowed})
    except OSError:
        return len(allowed)
