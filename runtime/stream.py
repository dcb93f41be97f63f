"""Streams and events. Each call here ends in one call of the device's back end: read `cuda/backend.py` next.

Around that call a stream keeps queued memory alive, tells the tracer, and explains a kernel's fault.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import torch

from streamscope.runtime.cpu.backend import CpuBackend
from streamscope.runtime.cuda.backend import CudaBackend
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.interpreter.backend import InterpreterBackend
from streamscope.runtime.operations import Graph, HostBuffer, Operation
from streamscope.tracing.records import CallKind, Dependency, Fault, OpInfo, OpKind, Place, StreamOpened
from streamscope.tracing.tracer import Tracer

Backend = CudaBackend | CpuBackend | InterpreterBackend  # each device's own calls for one stream
Span = Callable[..., AbstractContextManager[None]]  # `Device.span`, which marks a call on the host
Memory = torch.Tensor | HostBuffer  # on the device, or on the host


@dataclass(frozen=True)
class Event:
    """A place in a stream. It is complete once everything before that place has run."""

    stream: "Stream"
    place: Place
    handle: Any  # the back end's own event

    def query(self) -> bool:
        """Whether it is complete. Never blocks."""
        with self.stream._reporting_faults():
            is_complete = self.stream.backend.query_event(self.handle)
        if is_complete:
            self.stream._release(self.place.n_ops)
        return is_complete

    def synchronize(self) -> None:
        """Block the host until it is complete. What was enqueued after it may still be running."""
        with self.stream.span("event.synchronize", "wait", (self.place,)), self.stream._reporting_faults():
            self.stream.backend.synchronize_event(self.handle)
        self.stream._release(self.place.n_ops)
        self.stream.n_awaited = max(self.stream.n_awaited, self.place.n_ops)


class Stream:
    """A queue of kernels and copies. The device runs them one at a time, in order, while the host goes on."""

    is_blocking = False  # wait after each launch, as CUDA does under CUDA_LAUNCH_BLOCKING=1
    launch_cost_ns = 0  # host time added to each launch
    n_awaited = 0  # the operations before the latest event that the host has waited for

    def __init__(self, backend: Backend, description: StreamOpened, tracer: Tracer, span: Span) -> None:
        self.backend, self.tracer, self.span = backend, tracer, span
        self._log = tracer.open_stream(description, lambda: self.backend.read_times())
        self.end = Place(self._log.number if self._log else 0, 0)  # after all that has been enqueued
        self._in_flight = backend.in_flight  # kept alive until they are known to have run
        self._last_released: OpInfo | None = None
        # A stream that is dropped finishes its queue before the memory of that work is freed.
        weakref.finalize(self, backend.destroy).atexit = False

    def enqueue(self, *kernels: Operation) -> None:
        """Launch eagerly: one call into the device for each kernel."""
        one_by_one = self.is_blocking or self.launch_cost_ns or not self._has_room(len(kernels))
        for group in zip(kernels) if one_by_one else [kernels]:
            with self._launching(group) as clock:
                for kernel in group:
                    self.backend.launch(kernel.executable)
                    clock.append(monotonic_ns())

    def replay(self, graph: Graph) -> None:
        """Launch a whole graph, in one call."""
        with self._launching(graph.kernels):
            self.backend.launch_graph(graph.executable)

    def copy(self, name: str, to: Memory, source: Memory, *, blocking: bool = False) -> None:
        """Enqueue a copy. Both sides are touched when it runs, not now."""
        a, b = (side.tensor if isinstance(side, HostBuffer) else side for side in (to, source))
        if (a.dtype, a.numel()) != (b.dtype, b.numel()) or not (a.is_contiguous() and b.is_contiguous()):
            raise ValueError(f"{name}: both sides of a copy must be contiguous, and alike in size and dtype")
        to_host, from_host = isinstance(to, HostBuffer), isinstance(source, HostBuffer)
        kind: OpKind = "download" if to_host else "upload" if from_host else "copy"
        operation = self._operation(OpInfo(kind, name, bytes=a.nbytes), keep_alive=(a, b))
        is_pageable = any(isinstance(side, HostBuffer) and not side.pinned for side in (to, source))
        wait = self._waiting_for_copy(blocking) if blocking or is_pageable else nullcontext()
        with wait, self._launching([operation]):
            self.backend.copy_async(a, b)

    def record(self) -> Event:
        """An event at the present end of the queue."""
        with self._reporting_faults():
            return Event(self, self.end, self.backend.record_event())

    def wait_event(self, event: Event) -> None:
        """Hold back what follows on this stream until the event is complete. The host does not wait."""
        with self._launching([self._operation(OpInfo("wait", "wait for event"), keep_alive=event)]):
            self.backend.wait_event(event.handle)
        self.tracer.emit(Dependency(self.end, event.place))

    def synchronize(self, *others: "Stream", is_brief: bool = False) -> None:
        """Block the host until the queue is empty. This does no work: it takes as long as the work left."""
        streams = (self, *others)
        with self.span("synchronize", "wait", tuple(each.end for each in streams), is_brief=is_brief):
            for stream in streams:
                stream._wait_until_empty()

    def close(self) -> None:
        """Finish what is queued, and let the tracer forget this stream."""
        self._wait_until_empty()
        if self._log:
            self.tracer.close_stream(self._log)

    def _wait_until_empty(self) -> None:
        with self._reporting_faults():
            self.backend.synchronize()
        self._release(self.end.n_ops)

    # The bookkeeping

    def _operation(self, info: OpInfo, keep_alive: object = None) -> Operation:
        return Operation(info, self.tracer.index_of(info), None, keep_alive)

    @contextmanager
    def _launching(self, operations: Sequence[Operation]) -> Iterator[list[int]]:
        """Surrounds a launch. If there are several, the caller adds the time after each to the list."""
        if not self._has_room(min(len(operations), self.backend.capacity)):
            self._wait_for_room(len(operations))
        with self._reporting_faults(), self.backend.made_current():
            clock = [monotonic_ns()]
            try:
                yield clock
                clock[1:] = clock[1:] or [monotonic_ns()]
                busy_until = clock[-1] + self.launch_cost_ns
                while clock[-1] < busy_until:
                    clock[-1] = monotonic_ns()
            except BaseException:
                operations = operations[: len(clock) - 1]  # the rest were never launched
                raise
            finally:
                self._in_flight.extend(operations)
                self.end = Place(self.end.stream, self.end.n_ops + len(operations))
                if self._log and operations:
                    self.tracer.launched(self._log, [each.index for each in operations], clock)
        if self.is_blocking:
            self.synchronize(is_brief=True)

    @contextmanager
    def _waiting_for_copy(self, blocking: bool) -> Iterator[None]:
        """The system may move pageable memory at any time, so CUDA may copy it while the host waits.

        Here the host always does. A blocking copy is what a back end with no asynchronous one has to do.
        """
        kind: CallKind = "blocking copy" if blocking else "pageable copy"
        with self.span(kind, kind, (self.end,)):
            if blocking:
                self._wait_until_empty()
            yield
            self._wait_until_empty()

    def _has_room(self, n_ops: int) -> bool:
        room = self.backend.capacity - n_ops
        return len(self._in_flight) <= room or self.end.n_ops - self.backend.n_finished() <= room

    def _wait_for_room(self, n_ops: int) -> None:
        """The launch would block by itself. Waiting here first lets the tracer see it."""
        place = Place(self.end.stream, self.end.n_ops - max(0, self.backend.capacity - n_ops))
        with self.span("queue full", "queue full", (place,), is_brief=True):
            self.backend.wait_for(place.n_ops)  # type: ignore[union-attr]  # only cpu's queue is ever full

    def _release(self, n_finished: int) -> None:
        for _ in range(len(self._in_flight) - (self.end.n_ops - n_finished)):
            self._last_released = self._in_flight.popleft().info

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        """A kernel fails long after its launch has returned, so it is some later call that raises."""
        try:
            yield
        except RuntimeError as error:
            raise self._fault(*self.backend.diagnose(error)) from error

    def _fault(self, cause: str, culprit: int | None) -> KernelFaultError:
        """`culprit` is the number of the operation that failed. CUDA cannot tell."""
        n_released = self.end.n_ops - len(self._in_flight)
        if culprit is None:
            n_ops = min(max(n_released, self.backend.n_finished()), self.end.n_ops)
            last = self._in_flight[n_ops - n_released - 1].info if n_ops > n_released else self._last_released
            known = "No operation is known to have finished"
            if last:
                known = f"The last operation known to have finished is {last.title}"
            message = f"{cause}. {known}."
        else:
            n_ops, operation = culprit + 1, self._in_flight[culprit - n_released]
            if isinstance(operation.keep_alive, Event):
                operation.keep_alive.query()  # this stream only waited. The one that failed raises here
            kernel, title = operation.info.kernel, operation.info.title
            message = f"{kernel if title == kernel else f'{kernel} ({title})'} faulted at {cause}"
        place = Place(self.end.stream, n_ops)
        self.tracer.emit(Fault(self.tracer.now(), message, place, culprit is not None))
        return KernelFaultError(message)
