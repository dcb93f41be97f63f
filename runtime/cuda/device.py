"""The `cuda` device. Every operation goes to an explicit `torch.cuda.Stream`, never the default one."""

import logging
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import torch

from streamscope.common.units import size
from streamscope.runtime.cuda.compiled import Compiled
from streamscope.runtime.cuda.failures import cause_of_fault, cuda_cause, explaining, pinned_memory
from streamscope.runtime.cuda.graphs import Call, CudaGraph, GraphTimedByKernel, GraphTimedByLayer, marks_work
from streamscope.runtime.cuda.requirements import check_requirements
from streamscope.runtime.cuda.targets import caveat, dtype_for
from streamscope.runtime.cuda.timing import Clock, EventTimer
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.errors import KernelFaultError, OutOfDeviceMemoryError
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import HostBuffer, Operation, Shape
from streamscope.runtime.stream import Event, Stream
from streamscope.tracing.records import Place
from streamscope.tracing.tracer import Times

_GRAPH_TIMING = "STREAMSCOPE_GRAPH_TIMING"


class CudaStream(Stream[Call]):
    def __init__(self, device: "CudaDevice", name: str) -> None:
        self._stream = torch.cuda.Stream(device.memory)
        self._timer = EventTimer(device.clock)
        super().__init__(device, name)
        # torch's allocator would hand out the memory of what is still queued, unaware of this stream.
        weakref.finalize(self, _finish, self._stream, self._in_flight).atexit = False

    @contextmanager
    def _launching(self) -> Iterator[None]:
        with self._reporting_faults(), torch.cuda.stream(self._stream):
            yield

    def _submit(self, native: Call) -> None:
        if self._log:
            self._timer.time(native)
        else:
            native()

    def _submit_graph(self, graph: CudaGraph) -> None:
        if self._log:
            graph.replay_timed(self._timer)
        else:
            graph.replay()

    def _prepare_copy(self, to: torch.Tensor, source: torch.Tensor) -> Call:
        # This is cudaMemcpyAsync. Without `non_blocking`, torch would synchronize the stream after it.
        return partial(to.copy_, source.view(to.shape), non_blocking=True)

    def _after_pageable_copy(self) -> None:
        # The copy call has usually blocked already, but CUDA only says that it may.
        self._drain()

    def _prepare_wait(self, event: Event) -> Call:
        return partial(self._stream.wait_event, event.native)

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        with self._reporting_faults():
            event.record(self._stream)
        return event

    def _query(self, event: Event) -> bool:
        with self._reporting_faults():
            return bool(event.native.query())

    def _block_until(self, event: Event) -> None:
        with self._reporting_faults():
            event.native.synchronize()

    def _block_until_empty(self) -> None:
        with self._reporting_faults():
            self._stream.synchronize()

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        """Once a kernel has faulted, whichever CUDA call comes next fails. None says which kernel it was."""
        try:
            yield
        except RuntimeError as error:
            cause = cause_of_fault(error, "a launch")
            n_released = self._n_enqueued - len(self._in_flight)
            n_known = min(max(n_released, self._timer.n_read), self._n_enqueued)
            last = (
                self._in_flight[n_known - n_released - 1].info
                if n_known > n_released
                else self._last_released
            )
            known = (
                f"The last operation known to have finished is {last.title}."
                if last
                else "None had finished."
            )
            raise self._fault(f"{cause}. {known}", n_known, is_exact=False) from error

    def _read_times(self) -> Times:
        return self._timer.read()


def _finish(stream: torch.cuda.Stream, in_flight: Sequence[object]) -> None:
    if in_flight:
        with suppress(RuntimeError):  # after a fault nothing is running
            stream.synchronize()


class CudaDevice(Device[Call]):
    kind = "cuda"
    prefers_graphs = True  # a fast GPU runs a token's kernels quicker than Python can launch them
    _has_warned = False

    def __init__(self, index: int = 0) -> None:
        check_requirements(index)
        self._graph_timing = os.environ.get(_GRAPH_TIMING) or "kernel"
        if self._graph_timing not in ("kernel", "layer"):
            raise ValueError(f"{_GRAPH_TIMING} must be kernel or layer, not {self._graph_timing!r}")
        super().__init__()
        self.memory = torch.device("cuda", index)
        major, minor = torch.cuda.get_device_capability(self.memory)
        self.capability = 10 * major + minor
        # torch deals out the same 32 streams of each priority over and over. These two must never turn
        # out to be one that has a model's work on it, so they take another priority.
        with explaining("CUDA's own state"):
            self._setup_stream = torch.cuda.Stream(self.memory, priority=-1)  # loads, warms up and captures
            self.clock = Clock(torch.cuda.Stream(self.memory, priority=-1))

    @contextmanager
    def span(self, name: str, awaited: tuple[Place, ...] = (), *, is_brief: bool = False) -> Iterator[None]:
        # The NVTX range shows the same call in Nsight Systems.
        with torch.cuda.nvtx.range(name), super().span(name, awaited, is_brief=is_brief):
            yield

    def describe(self, n_streams: int = 1) -> str:
        support = " (not officially supported by Triton)" if caveat(self.capability) else ""
        return f"{self.memory}, {self.hardware()}{support}"

    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.memory)

    @cached_property
    def timing_note(self) -> str:  # type: ignore[override]
        if self._times_kernels_in_graphs:
            return "times are intervals between CUDA events"
        return "graphs are timed per layer; a kernel's part is estimated"

    @cached_property
    def _times_kernels_in_graphs(self) -> bool:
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
        # Ours runs on other streams, so it must not get what the caller's queued torch work has freed.
        what = f"a buffer of {size(math.prod(shape) * dtype.itemsize)}"
        with explaining(what), torch.cuda.stream(self._setup_stream):
            return super().empty(shape, dtype)

    def fill(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        # Converted on the host: torch would do it on the GPU, in memory that nobody has counted.
        values = values.to(tensor.dtype)
        with torch.cuda.stream(self._setup_stream):
            tensor.copy_(values, non_blocking=True)
        self._setup_stream.synchronize()  # nothing else orders this stream with the ones that will read

    def host_buffer(self, shape: Shape, dtype: torch.dtype, *, pinned: bool = True) -> HostBuffer:
        try:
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

    def stream(self, name: str = "stream", *, one_of: int = 1) -> CudaStream:
        return CudaStream(self, name)

    def capture(self, kernels: Sequence[Operation[Call]]) -> CudaGraph:
        if not self.tracer.is_recording:
            return CudaGraph(kernels, self._setup_stream)
        timed = GraphTimedByKernel if self._times_kernels_in_graphs else GraphTimedByLayer
        return timed(kernels, self._setup_stream)

    def warm_up(self, kernels: Sequence[Operation[Call]]) -> None:
        # CUDA loads a kernel's code on its first launch, which can stall every stream.
        try:
            with torch.cuda.stream(self._setup_stream):
                for kernel in kernels:
                    kernel.native()
            self._setup_stream.synchronize()
        except RuntimeError as error:
            cause = cause_of_fault(error, "the kernels' code")
            raise KernelFaultError(
                f"{cause}, in the kernels' first run. CUDA cannot say which it was: --device cpu can."
            ) from error

    def _prepare_kernel(self, launch: Launch) -> Bound[Call]:
        with explaining(launch.kernel.__name__), torch.cuda.device(self.memory):
            compiled = Compiled(launch)
            # `kernel[grid](...)` would inspect every argument again on each launch. This does not.
            call = partial(compiled.kernel[launch.grid_xyz], *launch.arguments.values())
        return Bound(call, compiled.variant, compiled.listings)
