"""The `cuda` device. Every operation goes to an explicit `torch.cuda.Stream`, never the default one."""

import copy
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby
from typing import Self

import torch

from streamscope.common.units import size
from streamscope.runtime.cuda.backend import CudaBackend, TimedCudaBackend
from streamscope.runtime.cuda.clock import Clock
from streamscope.runtime.cuda.compiled import Compiled
from streamscope.runtime.cuda.current import on_stream
from streamscope.runtime.cuda.failures import cause_of_fault, cuda_cause, explaining, pinned_memory
from streamscope.runtime.cuda.graphs import CudaGraph, GraphTimedByKernel, GraphTimedByLayer, marks_work
from streamscope.runtime.cuda.requirements import check_requirements
from streamscope.runtime.cuda.targets import caveat, dtype_for
from streamscope.runtime.cuda.timing import described_as_one, launch_each, measure_event_cost
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.errors import KernelFaultError, OutOfDeviceMemoryError
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Graph, HostBuffer, Operation, Shape
from streamscope.tracing.records import CallKind, EventCost, Place, StreamKind
from streamscope.tracing.tracer import Tracer

_GRAPH_TIMING, _TIME_EVERY = "STREAMSCOPE_GRAPH_TIMING", "STREAMSCOPE_TIME_EVERY"


class CudaDevice(Device):
    """An NVIDIA GPU. torch supplies its memory and streams, and Triton compiles and launches the kernels."""

    kind = "cuda"
    prefers_graphs = True  # a fast GPU runs a token's kernels quicker than Python can launch them
    _has_warned = False

    def __init__(self, index: int = 0) -> None:
        check_requirements(index)
        self._graph_timing = os.environ.get(_GRAPH_TIMING) or "kernel"
        if self._graph_timing not in ("kernel", "layer"):
            raise ValueError(f"{_GRAPH_TIMING} must be kernel or layer, not {self._graph_timing!r}")
        every = os.environ.get(_TIME_EVERY) or "64"
        if not every.isdecimal() or int(every) < 1:
            raise ValueError(f"{_TIME_EVERY} must be a whole number of at least 1, not {every!r}")
        self.time_every = int(every)
        super().__init__()
        self.memory = torch.device("cuda", index)
        major, minor = torch.cuda.get_device_capability(self.memory)
        self.capability = 10 * major + minor
        # torch has a pool of 32 streams for each priority, and hands them out again and again. These two
        # take another priority, so that they are never a stream that has a model's work on it.
        with explaining("CUDA's own state"):
            self._setup_stream = torch.cuda.Stream(self.memory, priority=-1)  # loads, warms up and captures
            self.clock = Clock(torch.cuda.Stream(self.memory, priority=-1))

    @contextmanager
    def span(
        self, name: str, kind: CallKind = "other", awaited: tuple[Place, ...] = (), *, is_brief: bool = False
    ) -> Iterator[None]:
        # The NVTX range shows the same call in Nsight Systems.
        with torch.cuda.nvtx.range(name), super().span(name, kind, awaited, is_brief=is_brief):
            yield

    def describe(self, n_streams: int = 1) -> str:
        support = " (not officially supported by Triton)" if caveat(self.capability) else ""
        return f"{self.memory}, {self.hardware()}{support}"

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.memory)

    @cached_property
    def timing_note(self) -> str:  # type: ignore[override]
        if self.times_kernels_in_graphs:
            return "times are intervals between CUDA events"
        return "graphs are timed per layer; a kernel's part is estimated"

    @cached_property
    def event_cost(self) -> EventCost:  # type: ignore[override]
        return measure_event_cost(self._setup_stream)

    @cached_property
    def times_kernels_in_graphs(self) -> bool:
        if self._graph_timing == "layer":
            return False
        to, source = (self.empty((1,), torch.int32) for _ in range(2))
        return marks_work(partial(to.copy_, source, non_blocking=True), self._setup_stream)

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        dtype = requested or dtype_for(self.capability, checkpoint)
        if not requested and dtype != checkpoint and not self._has_warned:
            self._has_warned = True  # loading asks several times
            logging.getLogger(__name__).warning("streamscope: %s", caveat(self.capability))
        return dtype

    def free_memory(self) -> int:
        kept_by_torch = torch.cuda.memory_reserved(self.memory) - torch.cuda.memory_allocated(self.memory)
        return torch.cuda.mem_get_info(self.memory)[0] + kept_by_torch

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        # torch reuses freed memory at once, trusting the current stream to order the old work and the new.
        # Our work runs on other streams, so it must not get memory that the caller's queued work still uses.
        what = f"a buffer of {size(math.prod(shape) * dtype.itemsize)}"
        with explaining(what), on_stream(self._setup_stream):
            return super().empty(shape, dtype)

    def fill(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        # Converted on the host: torch would do it on the GPU, in memory that `require_memory` did not count.
        values = values.to(tensor.dtype)
        with on_stream(self._setup_stream):
            tensor.copy_(values, non_blocking=True)
        self._setup_stream.synchronize()  # nothing else orders this stream with the ones that will read

    def host_buffer(self, shape: Shape, dtype: torch.dtype, *, pinned: bool = True) -> HostBuffer:
        try:
            with torch.cuda.device(self.memory):
                tensor = torch.zeros(shape, dtype=dtype, pin_memory=pinned)
        except RuntimeError as error:
            if "out of memory" not in (cuda_cause(error) or ""):
                raise
            raise OutOfDeviceMemoryError(
                f"CUDA cannot pin {size(math.prod(shape) * dtype.itemsize)} of host memory. "
                "Ask for fewer outputs in a batch, or use --copy pageable."
            ) from error
        if pinned:
            pinned_memory.add(tensor.untyped_storage())
        return HostBuffer(tensor, pinned)

    def _open_backend(self, kind: StreamKind, one_of: int) -> CudaBackend:
        backend = TimedCudaBackend if self.tracer.is_recording else CudaBackend
        return backend(torch.cuda.Stream(self.memory), self.clock)

    def capture(self, kernels: Sequence[Operation]) -> Graph:
        graph = CudaGraph
        if self.tracer.is_recording:
            graph = GraphTimedByKernel if self.times_kernels_in_graphs else GraphTimedByLayer
        return Graph(kernels, graph(kernels, self._setup_stream))

    def timed_together(self, kernels: Sequence[Operation], graph: Graph | None) -> Sequence[Operation]:
        if graph:
            replay = graph.executable.captured.replay
            return [self.operation(described_as_one("graph", kernels), replay, graph)]
        # A layer at a time, so that it still shows whether the launches keep ahead of the GPU.
        layers = [list(layer) for _, layer in groupby(kernels, key=lambda kernel: kernel.info.layer)]
        return [
            self.operation(described_as_one("kernel", each), partial(launch_each, each)) for each in layers
        ]

    def warm_up(self, kernels: Sequence[Operation]) -> None:
        # CUDA loads a kernel's code on its first launch, which can stall every stream.
        try:
            with on_stream(self._setup_stream):
                for kernel in kernels:
                    kernel.executable()
            self._setup_stream.synchronize()
        except RuntimeError as error:
            cause = cause_of_fault(error, "the kernels' code")
            raise KernelFaultError(
                f"{cause}, in the kernels' first run. CUDA cannot say which it was: --device cpu can."
            ) from error

    def _prepare_kernel(self, launch: Launch) -> Bound:
        with explaining(launch.kernel.__name__), torch.cuda.device(self.memory):
            compiled = Compiled(launch)
            # `kernel[grid](...)` would inspect every argument again on each launch. This does not.
            call = partial(compiled.kernel[launch.grid_xyz], *launch.arguments.values())
        return Bound(call, compiled.variant, compiled.listings)


class SeveralGpus(CudaDevice):
    """`cuda:0,cuda:1`: a model's layers are spread over these GPUs, for pipeline parallelism.

    It is itself the last GPU, where the logits are made and sampled. The others come before it.
    """

    def __init__(self, indices: Sequence[int]) -> None:
        if len(set(indices)) < len(indices):
            raise ValueError("a GPU is named twice. For several stages on one GPU, use --stages")
        check_requirements(max(indices))
        self._earlier = [CudaDevice(index) for index in indices[:-1]]
        super().__init__(indices[-1])
        for gpu in self.members:
            gpu.label = str(gpu.memory)
        for gpu in self._earlier:
            gpu.progress = lambda text, fraction: self.progress(text, fraction)

    def __copy__(self) -> Self:
        """A copy can have a tracer of its own, and so must each of its GPUs."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _earlier=list(map(copy.copy, self._earlier)))
        return twin

    @property
    def members(self) -> Sequence[CudaDevice]:
        return [*self._earlier, self]

    def trace(self, tracer: Tracer) -> None:
        super().trace(tracer)
        for gpu in self._earlier:
            gpu.tracer, gpu._variants_reported = tracer, self._variants_reported

    def describe(self, n_streams: int = 1) -> str:
        return f"{','.join(gpu.label for gpu in self.members)}, {self.hardware()}"

    def hardware(self) -> str:
        return " and ".join(dict.fromkeys(map(CudaDevice.hardware, self.members)))

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        oldest = min(self.members, key=lambda gpu: gpu.capability)
        return CudaDevice.choose_dtype(oldest, requested, checkpoint)
