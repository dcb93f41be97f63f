"""The five things that asynchronous execution is made of, on any device.

    device   owns memory, and prepares operations: kernels and copies
    stream   a queue; its operations run one at a time, in order, while the host goes on
    event    a place in a stream, which the host or another stream can wait for
    graph    a fixed list of kernels that is enqueued in one call
    buffer   host memory that a copy can fill or read while the host is elsewhere

Streams are not ordered with each other, except by events.
"""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from time import monotonic_ns
from typing import Any, Generic, TypeVar

import torch

from streamscope.runtime.launch import Launch
from streamscope.tracing.records import OpInfo, OpKind
from streamscope.tracing.tracer import Times, Tracer
from streamscope.tracing.units import size

Shape = tuple[int, ...]
Native = TypeVar("Native")  # an operation in the form that one device runs


@dataclass(frozen=True)
class HostBuffer:
    """Host memory. A GPU can copy to or from it behind the host's back only if it is pinned."""

    tensor: torch.Tensor
    pinned: bool

    def __getitem__(self, rows: slice) -> "HostBuffer":
        return HostBuffer(self.tensor[rows], self.pinned)


@dataclass(frozen=True, slots=True)
class Operation(Generic[Native]):
    """A kernel, copy or wait, prepared once and ready to be enqueued any number of times."""

    info: OpInfo
    native: Native
    needs: object  # the memory that it uses, which must outlive each run of it


class Graph(Generic[Native]):
    """Kernels with all their addresses and arguments frozen. Only what is in memory can change."""

    def __init__(self, kernels: Sequence[Operation[Native]]) -> None:
        if any(kernel.info.kind != "kernel" for kernel in kernels):
            raise ValueError("a graph holds only kernels: enqueue copies and waits around it")
        self.kernels = tuple(kernels)
        self.infos = tuple(kernel.info for kernel in kernels)


@dataclass(frozen=True)
class Event:
    """Complete once everything that was on its stream when it was recorded has run."""

    stream: "Stream[Any]"
    count: int  # operations ahead of it
    native: Any

    def query(self) -> bool:
        """Whether it is complete. Never blocks."""
        if is_complete := self.stream._query(self):
            self.stream._release(self.count)
        return is_complete

    def synchronize(self) -> None:
        """Block the host until it is complete. What was enqueued after it may still be running."""
        with self.stream.device.tracer.waiting("event.synchronize"):
            self.stream._block_until(self)
        self.stream._release(self.count)


class Stream(ABC, Generic[Native]):
    def __init__(self, device: "Device[Native]") -> None:
        self.device = device
        self._count = 0
        self._in_flight: deque[Operation[Native]] = deque()
        self._log = device.tracer.add_stream(self._read_times)

    def enqueue(self, *operations: Operation[Native]) -> None:
        """Launch eagerly: one call into the device for each operation."""
        self._retain(operations)
        log, submit = self._log, self._submit
        with self._made_current():
            for operation in operations:
                if log:
                    log.entries.append((operation.info, monotonic_ns()))
                submit(operation.native)

    def replay(self, graph: Graph[Native]) -> None:
        """Launch a whole graph, in one call."""
        self._retain(graph.kernels)
        if self._log:
            self._log.entries.extend(zip(graph.infos, repeat(monotonic_ns())))
        with self._made_current():
            self._submit_graph(graph)

    def copy(self, name: str, to: torch.Tensor | HostBuffer, source: torch.Tensor | HostBuffer) -> None:
        """Enqueue a copy. Both sides are touched when it runs, not now. Pageable memory makes it block."""
        kind: OpKind = (
            "download"
            if isinstance(to, HostBuffer)
            else "upload"
            if isinstance(source, HostBuffer)
            else "copy"
        )
        is_pageable = any(isinstance(side, HostBuffer) and not side.pinned for side in (to, source))
        a, b = (side.tensor if isinstance(side, HostBuffer) else side for side in (to, source))
        if (a.dtype, a.numel()) != (b.dtype, b.numel()) or not (a.is_contiguous() and b.is_contiguous()):
            raise ValueError(f"{name}: both sides of a copy must be contiguous, and alike in size and dtype")
        self.enqueue(Operation(OpInfo(kind, name, bytes=a.nbytes), self._prepare_copy(a, b), (a, b)))
        if is_pageable:
            self._after_pageable_copy()

    def record(self) -> Event:
        """An event at the present end of the queue."""
        return Event(self, self._count, self._record())

    def wait(self, event: Event) -> None:
        """Hold back what follows on this stream until the event. The host does not wait."""
        self.enqueue(Operation(OpInfo("wait", "wait for event"), self._prepare_wait(event), event))

    def synchronize(self) -> None:
        """Block the host until the queue is empty. It does no work: it takes as long as the work left."""
        with self.device.tracer.waiting("synchronize"):
            self._block_until_empty()
        self._release(self._count)

    def _retain(self, operations: Sequence[Operation[Native]]) -> None:
        """Keep operations, and so their memory, alive until they are known to have run."""
        self._in_flight.extend(operations)
        self._count += len(operations)
        if self._log:
            self._log.make_room()

    def _release(self, finished: int) -> None:
        for _ in range(len(self._in_flight) - (self._count - finished)):
            self._in_flight.popleft()

    # What each device supplies

    def _made_current(self) -> AbstractContextManager[object]:
        return nullcontext()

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


class Device(ABC, Generic[Native]):
    kind: str  # "cuda", "cpu" or "interpreter"
    description: str
    timing_note = ""  # what a reader of its timestamps should know
    prefers_graphs = False
    memory = torch.device("cpu")

    def __init__(self) -> None:
        self.tracer = Tracer()  # a stream reports to the tracer that was here when it was made

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        return requested or checkpoint

    def free_memory(self) -> int:
        return int(re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())[0]) * 1024

    def require_memory(self, n_bytes: int, what: str, remedy: str) -> None:
        """Refuse now what would otherwise get the process killed halfway through."""
        if n_bytes > (free := self.free_memory()):
            raise ValueError(
                f"{what} would take {size(n_bytes)}, and {self.kind} has {size(free)} free. {remedy}"
            )

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """Device memory, with whatever it held before."""
        return torch.empty(shape, dtype=dtype, device=self.memory)

    def fill(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Set device memory and return when that is done: for loading, before any stream uses it."""
        tensor.copy_(values)

    def upload(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """New device memory that holds these values."""
        tensor = self.empty(tuple(values.shape), dtype or values.dtype)
        self.fill(tensor, values)
        return tensor

    def host_buffer(self, shape: Shape, dtype: torch.dtype, *, pinned: bool = True) -> HostBuffer:
        return HostBuffer(torch.zeros(shape, dtype=dtype), pinned)

    def bind(self, launch: Launch) -> Operation[Native]:
        """Compile a launch if need be, and resolve its arguments, so that enqueueing it is cheap."""
        return Operation(launch.info, self._prepare_kernel(launch), launch)

    def capture(self, kernels: Sequence[Operation[Native]]) -> Graph[Native]:
        """Record kernels as a graph, without running them."""
        return Graph(kernels)

    def warm_up(self, kernels: Sequence[Operation[Native]]) -> None:
        """Pay whatever a kernel's first run costs, now. The kernels may or may not be run."""

    @abstractmethod
    def stream(self) -> Stream[Native]: ...

    @abstractmethod
    def _prepare_kernel(self, launch: Launch) -> Native: ...
