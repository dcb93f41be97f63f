"""Streams and events: what all devices have in common. Each supplies the few calls at the end."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Generic

import torch

from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.operations import Graph, HostBuffer, Native, Operation
from streamscope.tracing.records import Dependency, Fault, OpInfo, OpKind, Place
from streamscope.tracing.tracer import Times

if TYPE_CHECKING:
    from streamscope.runtime.device import Device

Memory = torch.Tensor | HostBuffer


@dataclass(frozen=True)
class Event:
    """Complete once everything that was on its stream when it was recorded has run."""

    stream: "Stream[Any]"
    place: Place
    native: Any

    def query(self) -> bool:
        """Whether it is complete. Never blocks."""
        if is_complete := self.stream._query(self):
            self.stream._release(self.place.n_ops)
        return is_complete

    def synchronize(self) -> None:
        """Block the host until it is complete. What was enqueued after it may still be running."""
        with self.stream.device.span("event.synchronize", (self.place,)):
            self.stream._block_until(self)
        self.stream._release(self.place.n_ops)


def synchronize(*streams: "Stream[Any]", is_brief: bool = False) -> None:
    """Block the host until these queues are empty. It does no work: it takes as long as the work left."""
    with streams[0].device.span("synchronize", tuple(stream._end for stream in streams), is_brief=is_brief):
        for stream in streams:
            stream._drain()


class Stream(ABC, Generic[Native]):
    is_blocking = False  # wait after each launch, as CUDA does under CUDA_LAUNCH_BLOCKING=1
    launch_cost_ns = 0  # host time added to each launch

    def __init__(self, device: "Device[Native]", name: str) -> None:
        self.device = device
        self._n_enqueued = 0
        self._in_flight: deque[Operation[Native]] = deque()  # kept alive until they are known to have run
        self._last_released: OpInfo | None = None
        self._tracer = device.tracer
        self._log = self._tracer.open_stream(name, self._read_times)

    def enqueue(self, *operations: Operation[Native]) -> None:
        """Launch eagerly: one call into the device for each operation."""
        if self.is_blocking or self.launch_cost_ns or not self._has_room(len(operations)):
            for operation in operations:
                self._launch([operation], self._submit, [operation.native])
        elif operations:
            self._launch(operations, self._submit, [operation.native for operation in operations])

    def replay(self, graph: Graph[Native]) -> None:
        """Launch a whole graph, in one call."""
        self._launch(graph.kernels, self._submit_graph, [graph])

    def copy(self, name: str, to: Memory, source: Memory, *, blocking: bool = False) -> None:
        """Enqueue a copy. Both sides are touched when it runs, not now."""
        operation = self._copy_operation(name, to, source)
        if blocking:  # what a back end without an asynchronous copy has to do
            with self.device.span("blocking copy", (self._end,)):
                self._drain()
                self.enqueue(operation)
                self._drain()
        elif any(isinstance(side, HostBuffer) and not side.pinned for side in (to, source)):
            # The system may move pageable memory at any time, so CUDA copies it while the host stands by.
            with self.device.span("pageable copy", (self._end,)):
                self.enqueue(operation)
                self._after_pageable_copy()
        else:
            self.enqueue(operation)

    def record(self) -> Event:
        """An event at the present end of the queue."""
        return Event(self, self._end, self._record())

    def wait(self, event: Event) -> None:
        """Hold back what follows on this stream until the event. The host does not wait."""
        self.enqueue(
            self.device.operation(OpInfo("wait", "wait for event"), self._prepare_wait(event), event)
        )
        self._tracer.emit(Dependency(self._end, event.place))

    def synchronize(self) -> None:
        synchronize(self)

    def close(self) -> None:
        """Finish what is queued, and let the tracer forget this stream."""
        self._drain()
        if self._log:
            self._tracer.close_stream(self._log)

    def _launch(
        self, operations: Sequence[Operation[Native]], submit: Callable[[Any], None], calls: Sequence[object]
    ) -> None:
        self._wait_for_room(len(operations))
        with self._launching():
            clock = [monotonic_ns()]
            try:
                for call in calls:
                    submit(call)
                    clock.append(monotonic_ns())
                busy_until = clock[-1] + self.launch_cost_ns
                while clock[-1] < busy_until:
                    clock[-1] = monotonic_ns()
            finally:
                n_made = len(clock) - 1
                self._retain(operations if n_made == len(calls) else operations[:n_made], clock)
        if self.is_blocking:
            synchronize(self, is_brief=True)

    def _copy_operation(self, name: str, to: Memory, source: Memory) -> Operation[Native]:
        a, b = (side.tensor if isinstance(side, HostBuffer) else side for side in (to, source))
        if (a.dtype, a.numel()) != (b.dtype, b.numel()) or not (a.is_contiguous() and b.is_contiguous()):
            raise ValueError(f"{name}: both sides of a copy must be contiguous, and alike in size and dtype")
        kind: OpKind = "download" if a is not to else "upload" if b is not source else "copy"
        return self.device.operation(OpInfo(kind, name, bytes=a.nbytes), self._prepare_copy(a, b), (a, b))

    @property
    def _end(self) -> Place:
        return Place(self._log.number if self._log else 0, self._n_enqueued)

    def _drain(self) -> None:
        self._block_until_empty()
        self._release(self._n_enqueued)

    def _retain(self, operations: Sequence[Operation[Native]], clock: list[int]) -> None:
        self._in_flight.extend(operations)
        self._n_enqueued += len(operations)
        if self._log:
            self._tracer.launched(self._log, [operation.index for operation in operations], clock)

    def _release(self, n_finished: int) -> None:
        for _ in range(len(self._in_flight) - (self._n_enqueued - n_finished)):
            self._last_released = self._in_flight.popleft().info

    def _fault(self, message: str, n_ops: int, *, is_exact: bool) -> KernelFaultError:
        self._tracer.emit(Fault(self._tracer.now(), message, Place(self._end.stream, n_ops), is_exact))
        return KernelFaultError(message)

    # What each device supplies

    def _launching(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _has_room(self, n_ops: int) -> bool:
        return True

    def _wait_for_room(self, n_ops: int) -> None:
        """For a device that can tell when its queue is full. Any other just blocks in the launch."""

    def _after_pageable_copy(self) -> None:
        """For a device whose own copy call would not have blocked."""

    def _block_until_empty(self) -> None:
        self._block_until(self.record())

    @abstractmethod
    def _submit(self, native: Native) -> None: ...

    @abstractmethod
    def _submit_graph(self, graph: Any) -> None: ...

    @abstractmethod
    def _prepare_copy(self, to: torch.Tensor, source: torch.Tensor) -> Native: ...

    @abstractmethod
    def _prepare_wait(self, event: Event) -> Native: ...

    @abstractmethod
    def _record(self) -> object: ...

    @abstractmethod
    def _query(self, event: Event) -> bool: ...

    @abstractmethod
    def _block_until(self, event: Event) -> None: ...

    @abstractmethod
    def _read_times(self) -> Times:
        """Called by the collector's thread. Must not wait."""
