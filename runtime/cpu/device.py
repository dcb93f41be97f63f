"""The `cpu` device. Its streams are the ring in stream.c; this file only hands commands to it."""

import atexit
import ctypes
import weakref
from collections.abc import Sequence

import torch

from streamscope.common.units import counted
from streamscope.runtime.cpu.build import Builder
from streamscope.runtime.cpu.huge_pages import HugePages
from streamscope.runtime.cpu.native import Command, Commands, load_stream_library, words
from streamscope.runtime.cpu.programs import Programs
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.errors import DeviceUnavailableError
from streamscope.runtime.host_limits import usable_cores
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Graph, Operation, Shape
from streamscope.runtime.stream import Event, Stream
from streamscope.tracing.tracer import Times


class CpuGraph(Graph[Commands]):
    """The commands side by side in one array, which C enqueues without returning to Python."""

    def __init__(self, kernels: Sequence[Operation[Commands]]) -> None:
        super().__init__(kernels)
        self.commands = (Command * len(kernels))(*(kernel.native[0] for kernel in kernels))


class CpuStream(Stream[Commands]):
    def __init__(self, device: "CpuDevice", name: str, workers: int) -> None:
        self._c = device.library
        self.handle: int = self._c.stream_open(workers)
        if not self.handle:
            raise DeviceUnavailableError(f"could not start {workers} worker threads: ask for fewer")
        self._address = ctypes.c_void_p(self.handle)
        self._capacity = ctypes.c_int.in_dll(self._c, "stream_capacity").value
        self._times_read = 0
        super().__init__(device, name)
        # The workers must finish before the memory of what is still queued is freed.
        weakref.finalize(self, _close, self._c, self.handle, self._in_flight).atexit = False
        _open_streams.add(self)

    def _submit(self, native: Commands) -> None:
        self._c.stream_enqueue(self._address, native, 1)

    def _submit_graph(self, graph: CpuGraph) -> None:
        self._c.stream_enqueue(self._address, graph.commands, len(graph.commands))

    def _has_room(self, n_ops: int) -> bool:
        return bool(self._n_enqueued + n_ops - self._c.stream_completed(self.handle) <= self._capacity)

    def _wait_for_room(self, n_ops: int) -> None:
        # stream.c would wait by itself. Waiting here puts it on the record.
        if not self._has_room(n_ops := min(n_ops, self._capacity)):
            place = self._end._replace(n_ops=self._n_enqueued + n_ops - self._capacity)
            with self.device.span("queue full", (place,), is_brief=True):
                self._c.stream_wait(self.handle, place.n_ops)

    def _prepare_copy(self, to: torch.Tensor, source: torch.Tensor) -> Commands:
        return Command.of(self._c.copy_program, words(to.data_ptr(), source.data_ptr(), to.nbytes))

    def _after_pageable_copy(self) -> None:
        # Modelled: to a CPU all memory is alike, but CUDA makes the host wait here.
        self._drain()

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

    def _first_fault(self) -> tuple[int, str] | None:
        """The number of the operation, and where in it."""
        number = ctypes.c_uint64()
        where = self._c.stream_fault(self.handle, number)
        return (number.value, where.decode()) if where else None

    def _report_fault(self) -> None:
        if fault := self._first_fault():
            number, where = fault
            culprit = self._in_flight[number - self._n_enqueued]
            if isinstance(culprit.needs, Event) and isinstance(culprit.needs.stream, CpuStream):
                culprit.needs.stream._report_fault()  # this one only waited for the stream that failed
            self._c.stream_wait(self.handle, number + 1)  # its other programs may still be running
            info = culprit.info
            name = info.kernel if info.title == info.kernel else f"{info.kernel} ({info.title})"
            raise self._fault(f"{name} faulted at {where}", number + 1, is_exact=True)

    def _read_times(self) -> Times:
        n_completed, fault = self._c.stream_completed(self.handle), self._first_fault()
        count = (
            min(n_completed, fault[0] + 1) if fault else n_completed
        ) - self._times_read  # the rest never ran
        times = (ctypes.c_int64 * (2 * count))()
        self._c.stream_times(self.handle, self._times_read, count, times)
        self._times_read += count
        return Times(times[:])


def _close(library: ctypes.CDLL, handle: int, _in_flight: object) -> None:
    library.stream_close(handle)


_open_streams: weakref.WeakSet[CpuStream] = weakref.WeakSet()


@atexit.register
def _drain_open_streams() -> None:
    """Without closing any: one may yet have to wait for another."""
    for stream in _open_streams:
        stream._c.stream_wait(stream.handle, stream._record())


class CpuDevice(Device[Commands]):
    """Each stream has `threads` workers of its own, like a GPU of its own. By default they share the cores.

    `checked` builds kernels that test every access against its tensor's extent.
    """

    kind = "cpu"
    modelled = ("pageable copy",)

    def __init__(self, threads: int | None = None, *, checked: bool = False) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        super().__init__()
        self._threads = threads
        builder = Builder()
        self.library = load_stream_library(builder)
        self._programs = Programs(builder, checked=checked)
        self._pages = HugePages()

    def describe(self, n_streams: int = 1) -> str:
        workers = counted(self._workers(n_streams), "worker")
        return f"cpu, {workers}" if n_streams == 1 else f"cpu, {n_streams} × {workers}"

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return self._pages.empty(shape, dtype)

    def stream(self, name: str = "stream", *, one_of: int = 1) -> CpuStream:
        return CpuStream(self, name, self._workers(one_of))

    def copy_stream(self) -> CpuStream:
        return CpuStream(self, "copy", 1)

    def _workers(self, n_streams: int) -> int:
        return self._threads or max(1, usable_cores() // n_streams)

    def capture(self, kernels: Sequence[Operation[Commands]]) -> CpuGraph:
        return CpuGraph(kernels)

    def _prepare_kernel(self, launch: Launch) -> Bound[Commands]:
        return self._programs.bind(launch)
