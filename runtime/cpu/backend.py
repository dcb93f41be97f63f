"""A stream of the `cpu` device: the methods of `cuda/backend.py`, on the ring in stream.c."""

import atexit
import ctypes
import os
from collections import deque
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch

from streamscope.runtime.cpu.native import Commands
from streamscope.runtime.errors import DeviceUnavailableError
from streamscope.runtime.operations import Operation
from streamscope.tracing.tracer import Times


class RingEvent(NamedTuple):
    """An event is only a count: it is complete once that ring has finished so many commands."""

    ring: ctypes.c_void_p
    n_commands: int


def open_ring(library: ctypes.CDLL, workers: int) -> ctypes.c_void_p:
    if not (ring := library.stream_open(workers)):
        raise DeviceUnavailableError(f"could not start {workers} worker threads: ask for fewer")
    return ctypes.c_void_p(ring)


class CpuBackend:
    """One ring of commands, and the worker threads that run them."""

    made_current = nullcontext  # each call names its ring

    def __init__(self, library: ctypes.CDLL, workers: int) -> None:
        self._c: Any = library
        self.ring = open_ring(library, workers)
        self.capacity = ctypes.c_int.in_dll(library, "stream_capacity").value
        self.in_flight: deque[Operation] = deque()
        self._n_times_read = 0
        _open_backends.add(self)

    def launch(self, kernel: Commands) -> None:
        self._c.stream_enqueue(self.ring, kernel, 1)

    def launch_graph(self, graph: Commands) -> None:
        self._c.stream_enqueue(self.ring, graph, len(graph))

    def copy_async(self, to: torch.Tensor, source: torch.Tensor) -> None:
        self._c.stream_copy_async(self.ring, to.data_ptr(), source.data_ptr(), to.nbytes)

    def synchronize(self) -> None:
        self.synchronize_event(self.record_event())

    def record_event(self) -> RingEvent:
        return RingEvent(self.ring, self._c.stream_submitted(self.ring))

    def wait_event(self, event: RingEvent) -> None:
        self._c.stream_wait_event(self.ring, *event)

    def query_event(self, event: RingEvent) -> bool:
        is_complete: bool = self._c.stream_completed(self.ring) >= event.n_commands
        if self.fault():
            raise RuntimeError("a kernel has faulted")  # like CUDA's, this error stays
        return is_complete

    def synchronize_event(self, event: RingEvent) -> None:
        self.wait_for(event.n_commands)
        self.query_event(event)  # which reports any fault

    # For the stream's bookkeeping

    def n_finished(self) -> int:
        return int(self._c.stream_completed(self.ring))

    def wait_for(self, n_commands: int) -> None:
        while not self._c.stream_wait_briefly(self.ring, n_commands):
            pass  # back in Python, where ctrl+c is noticed

    def fault(self) -> tuple[str, int] | None:
        """What went wrong, and the number of the command."""
        where = self._c.stream_fault(self.ring, culprit := ctypes.c_uint64())
        return (where.decode(), culprit.value) if where else None

    def read_times(self) -> Times:
        first, n_ran = self._n_times_read, self.n_finished()
        if fault := self.fault():
            n_ran = min(n_ran, fault[1] + 1)  # the rest were skipped
        self._n_times_read = n_ran
        times = (ctypes.c_int64 * (2 * (n_ran - first)))()
        self._c.stream_times(self.ring, first, n_ran - first, times)
        return Times(times[:])

    def diagnose(self, error: RuntimeError) -> tuple[str, int | None]:
        if not (fault := self.fault()):
            raise error
        self.wait_for(fault[1] + 1)  # its other programs may still be running
        return fault

    def destroy(self) -> None:
        if self in _open_backends:  # it stays there, with its memory, if ctrl+c ends this wait
            self.wait_for(self.record_event().n_commands)
            _open_backends.remove(self)
            self._c.stream_close(self.ring)


class _AfterFork:
    """Stands for the C library in a forked child, which has a copy of each ring but none of its threads."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            "a stream cannot be used after fork, as on CUDA. Start the child with multiprocessing's "
            "'spawn'. If the stream is a Context's, a new Context in the child works too."
        )


_open_backends: set[CpuBackend] = set()


def _disable_open_backends() -> None:
    while _open_backends:
        _open_backends.pop()._c = _AfterFork()


@atexit.register
def _abandon_open_backends() -> None:
    """Nobody will read the results, so the process does not wait for them."""
    for backend in list(_open_backends):
        backend._c.stream_abandon(backend.ring)
        # A program that is running goes on until the process ends, so its memory must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend.in_flight))


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_disable_open_backends)
