"""A device owns memory, turns launches into operations, and makes streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from streamscope.common.host_limits import available_memory, processor_name
from streamscope.common.units import size
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Graph, HostBuffer, Operation, Shape
from streamscope.runtime.stream import Backend, Stream
from streamscope.tracing.records import (
    CallKind,
    EventCost,
    KernelCode,
    OpInfo,
    Place,
    StreamKind,
    StreamOpened,
)
from streamscope.tracing.tracer import Tracer


class Bound(NamedTuple):
    """A launch as one device has prepared it."""

    executable: Any
    variant: str  # the same for all launches that run the same compiled code
    listings: Callable[[], dict[str, str]]  # that code, by language


class Device(ABC):
    """Where kernels run. The model uses only these methods, and never asks which device it has."""

    kind: str  # "cuda", "cpu" or "interpreter"
    timing_note = ""  # what a reader of its timestamps should know
    event_cost: EventCost | None = None  # if those come from events
    time_every = 1  # a recording has the time of each kernel for one in so many tokens
    label = ""  # tells it from the others, if a model is spread over several
    modelled: tuple[str, ...] = ()  # calls that block here only because they would on a GPU
    prefers_graphs = False
    memory = torch.device("cpu")

    def __init__(self) -> None:
        self.progress: Callable[[str, float | None], None] = lambda text, fraction: None
        self.trace(Tracer())

    def trace(self, tracer: Tracer) -> None:
        """Report to this tracer. It follows only the streams and operations made from now on."""
        self.tracer = tracer
        self._variants_reported: set[str] = set()

    def span(
        self, name: str, kind: CallKind = "other", awaited: tuple[Place, ...] = (), *, is_brief: bool = False
    ) -> AbstractContextManager[None]:
        """Marks a call on the host."""
        return self.tracer.span(name, kind, awaited, is_brief=is_brief)

    def describe(self, n_streams: int = 1) -> str:
        return self.kind

    @property
    def architecture(self) -> str:
        """Its key in the table of tile sizes."""
        return self.kind

    def hardware(self) -> str:
        return processor_name()

    @property
    def members(self) -> Sequence["Device"]:
        """Each of these takes an equal part of a model's layers, in order. The last is always this one."""
        return [self]

    def of_layer(self, layer: int, n_layers: int) -> "Device":
        return self.members[((layer + 1) * len(self.members) - 1) // n_layers]

    # Memory

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        return requested or checkpoint

    def free_memory(self) -> int:
        return available_memory()

    def require_memory(self, n_bytes: int, what: str, remedy: str) -> None:
        """Refuse now what would otherwise get the process killed halfway through."""
        if n_bytes > (free := self.free_memory()):
            raise ValueError(
                f"{what} would take {size(n_bytes)}, and {self.label or self.kind} has {size(free)} free. "
                f"{remedy}"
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

    # Work

    def bind(self, launch: Launch) -> Operation:
        """Compile a launch if need be, and resolve its arguments, so that enqueueing it is cheap."""
        executable, variant, listings = self._prepare_kernel(launch)
        if self.tracer.is_recording and variant not in self._variants_reported:
            self._variants_reported.add(variant)
            constants = {name: str(value) for name, value in launch.constants.items()}
            self.tracer.emit(KernelCode(variant, constants, {"Triton": launch.source, **listings()}))
        return self.operation(launch.info(variant), executable, keep_alive=launch)

    def bind_all(self, launches: Sequence[Launch]) -> list[Operation]:
        """Tells `progress` how many of the different kernels are ready."""
        kinds = [(launch.kernel.__name__, *launch.constants.values()) for launch in launches]
        ranks, operations = {kind: i for i, kind in enumerate(dict.fromkeys(kinds))}, []
        n_kinds = len(ranks)
        for launch, kind in zip(launches, kinds, strict=True):
            if kind in ranks:
                self.progress(f"Compiling {kind[0]}", ranks.pop(kind) / n_kinds)
            operations.append(self.bind(launch))
        return operations

    def operation(self, info: OpInfo, executable: object = None, keep_alive: object = None) -> Operation:
        return Operation(info, self.tracer.index_of(info), executable, keep_alive)

    def capture(self, kernels: Sequence[Operation]) -> Graph:
        """Record kernels as a graph, without running them."""
        return Graph(kernels, [kernel.executable for kernel in kernels])

    def timed_together(self, kernels: Sequence[Operation], graph: Graph | None) -> Sequence[Operation]:
        """The same work as a few operations, which cost less to time. Only `cuda` has a use for that."""
        return kernels

    def warm_up(self, kernels: Sequence[Operation]) -> None:  # noqa: B027 (only cuda needs one)
        """Pay whatever a kernel's first run costs, now. The kernels may or may not be run."""

    def stream(self, name: str = "stream", kind: StreamKind = "compute", *, one_of: int = 1) -> Stream:
        """A new stream, one of so many that will compute at the same time."""
        backend = self._open_backend(kind, one_of)
        return Stream(backend, StreamOpened(name, kind, self.label), self.tracer, self.span)

    @abstractmethod
    def _open_backend(self, kind: StreamKind, one_of: int) -> Backend: ...

    @abstractmethod
    def _prepare_kernel(self, launch: Launch) -> Bound: ...
