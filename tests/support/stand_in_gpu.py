"""A stand-in that computes nothing, but takes time as a GPU would. It is no GPU: its times are assumed.

The `cuda` device's own code runs above it, so a test knows the true times that this code should find.
A stream is only the time at which its queue will be empty.
"""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from time import monotonic_ns
from typing import Any, NamedTuple
from unittest import mock

import torch

from streamscope.llama.config import Config
from streamscope.llama.loading.loader import model_from
from streamscope.llama.model import Model
from streamscope.runtime.cuda import device as cuda_device
from streamscope.runtime.device import Bound
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import HostBuffer, Shape

# In nanoseconds. A call costs the host this much, beside the Python that models it.
LAUNCH, GRAPH_LAUNCH, RECORD, QUERY, ELAPSED_TIME = 6000, 10_000, 2000, 1000, 2000
EVENT_ON_DEVICE, LATENCY = 2000, 3000  # the second is from a call until an idle GPU begins
_CYCLES_PER_NS = 2
_OVERSLEEP = 200_000
_without_the_gil = ctypes.CDLL(None).sched_yield


class Ran(NamedTuple):
    kernel: str
    start: int
    end: int


def _spend(nanoseconds: int) -> None:
    until = monotonic_ns() + nanoseconds
    while monotonic_ns() < until:
        pass


def _wait_until(until: int) -> None:
    if (left := until - monotonic_ns()) > _OVERSLEEP:
        time.sleep((left - _OVERSLEEP) / 1e9)
    while monotonic_ns() < until:
        _without_the_gil()


class Stream:
    current: "Stream"

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.device, self.empty_at = torch.device("cuda", 0), 0
        self.capturing: Graph | None = None

    def put(self, duration: int) -> int:
        """Gives the start."""
        start = max(self.empty_at, monotonic_ns() + LATENCY)
        self.empty_at = start + duration
        return start

    def wait_event(self, event: "Event") -> None:
        self.empty_at = max(self.empty_at, event.time)

    def synchronize(self) -> None:
        _wait_until(self.empty_at)


class Graph:
    """Its times count from its last start."""

    ran: list[Ran] | None = None  # if it is a list, it gets each kernel's true times

    def __init__(self) -> None:
        self.start = self.length = 0
        self.kernels: list[Ran] = []

    def capture_begin(self, capture_error_mode: str) -> None:
        Stream.current.capturing = self

    def capture_end(self) -> None:
        Stream.current.capturing = None

    def replay(self) -> None:
        _spend(GRAPH_LAUNCH)
        self.start = start = Stream.current.put(self.length)
        if Graph.ran is not None:
            Graph.ran += [Ran(each.kernel, start + each.start, start + each.end) for each in self.kernels]


class Event:
    def __init__(self, enable_timing: bool = False, external: bool = False) -> None:
        self._time, self._duration = 0, EVENT_ON_DEVICE if enable_timing else 0
        self._graph: Graph | None = None

    @property
    def time(self) -> int:
        return self._time + (self._graph.start if self._graph else 0)

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or Stream.current
        if graph := stream.capturing:
            graph.length += self._duration
            self._graph, self._time = graph, graph.length
        else:
            _spend(RECORD)
            self._time = stream.put(self._duration) + self._duration

    def query(self) -> bool:
        _spend(QUERY)
        return self.time <= monotonic_ns()

    def synchronize(self) -> None:
        _wait_until(self.time)

    def elapsed_time(self, end: "Event") -> float:
        _spend(ELAPSED_TIME)
        return (end.time - self.time) / 1e6


def _launch(kernel: str, duration: int) -> None:
    if graph := Stream.current.capturing:
        graph.kernels.append(Ran(kernel, graph.length, graph.length + duration))
        graph.length += duration
        return
    _spend(LAUNCH)
    start = Stream.current.put(duration)
    if Graph.ran is not None:
        Graph.ran.append(Ran(kernel, start, start + duration))


@contextmanager
def _made_current(stream: Stream) -> Iterator[None]:
    previous, Stream.current = Stream.current, stream
    try:
        yield
    finally:
        Stream.current = previous


class _StandIn(cuda_device.CudaDevice):
    """Its memory is the host's. The weights stay untouched, and the logits are random."""

    duration_of: Callable[[Launch], int]

    def free_memory(self) -> int:
        return 1 << 50

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        if dtype == torch.float32:
            return torch.randn(shape)
        return (torch.zeros if dtype == torch.int32 else torch.empty)(shape, dtype=dtype)

    def fill(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        pass

    def host_buffer(self, shape: Shape, dtype: torch.dtype, *, pinned: bool = True) -> HostBuffer:
        return HostBuffer(torch.zeros(shape, dtype=dtype), pinned)

    def _prepare_kernel(self, launch: Launch) -> Bound:
        name = launch.kernel.__name__
        return Bound(partial(_launch, name, self.duration_of(launch)), name, dict)


@contextmanager
def on_a_stand_in(config: Config, duration_of: Callable[[Launch], int]) -> Iterator[Model]:
    """A model of this shape, each of whose kernels takes so many nanoseconds."""
    Stream.current = Stream()
    replacements: dict[str, Any] = {
        **{
            "Stream": Stream,
            "Event": Event,
            "CUDAGraph": Graph,
            "stream": _made_current,
            "device": nullcontext,
        },
        "get_device_capability": lambda device: (9, 0),
        "get_device_name": lambda device: "a timed stand-in, not hardware",
        "_sleep": lambda cycles: Stream.current.put(cycles // _CYCLES_PER_NS),
    }
    with (
        mock.patch.multiple(torch.cuda, **replacements),
        mock.patch.object(torch.cuda.nvtx, "range", nullcontext),
        mock.patch.object(cuda_device, "check_requirements"),
    ):
        device = _StandIn()
        device.duration_of = duration_of
        yield model_from(
            config, lambda name, shape: torch.empty(shape, device="meta"), device, torch.bfloat16
        )
