"""The `cuda` device. Every operation goes to an explicit `torch.cuda.Stream`, never the default one."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch

from streamscope.runtime.cuda.requirements import check_requirements
from streamscope.runtime.cuda.timing import EventTimer, timing_event
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.launch import Launch
from streamscope.runtime.listings import without_debug_lines, without_locations
from streamscope.runtime.operations import Graph, HostBuffer, Operation, Shape
from streamscope.runtime.stream import Event, Stream
from streamscope.tracing.records import Place
from streamscope.tracing.tracer import Times

# Puts one operation on torch's current stream, and returns.
Call = Callable[[], object]


class Capture:
    """A CUDA graph. If timed, it records an event before each kernel and after the last."""

    def __init__(self, kernels: Sequence[Operation[Call]], stream: torch.cuda.Stream, *, timed: bool) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.marks = [timing_event(in_graph=True) for _ in range(len(kernels) + 1)] if timed else []
        collects_garbage = gc.isenabled()
        gc.disable()  # freeing an older graph now would spoil the capture
        with torch.cuda.stream(stream):
            # `with torch.cuda.graph(...)` would synchronize the device, and let other threads spoil this.
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                for i, kernel in enumerate(kernels):
                    if timed:
                        self.marks[i].record()
                    kernel.native()
                if timed:
                    self.marks[-1].record()
            finally:
                self.graph.capture_end()
                if collects_garbage:
                    gc.enable()


class CudaGraph(Graph[Call]):
    """Each replay overwrites a capture's events, so a timed one is reused only once they have been read."""

    def __init__(self, kernels: Sequence[Operation[Call]], stream: torch.cuda.Stream, *, timed: bool) -> None:
        super().__init__(kernels)
        self.capture = partial(Capture, self.kernels, stream)
        self.untimed = self.capture(timed=False)
        self.spare_timed = [self.capture(timed=True) for _ in range(3 if timed else 0)]


class CudaStream(Stream[Call]):
    def __init__(self, device: "CudaDevice", name: str) -> None:
        self._stream = torch.cuda.Stream(device.memory)
        self._timer = EventTimer(device.memory)
        super().__init__(device, name)
        # torch's allocator would hand out the memory of what is still queued, unaware of this stream.
        weakref.finalize(self, _finish, self._stream, self._in_flight).atexit = False

    @contextmanager
    def _launching(self) -> Iterator[None]:
        with self._reporting_faults(), torch.cuda.stream(self._stream):
            yield

    def _submit(self, native: Call) -> None:
        if self._log:
            self._timer.time_operation(native)
        else:
            native()

    def _submit_graph(self, graph: CudaGraph) -> None:
        if not self._log:
            graph.untimed.graph.replay()
            return
        capture = graph.spare_timed.pop() if graph.spare_timed else graph.capture(timed=True)
        self._timer.time_graph(capture.graph.replay, capture.marks, lambda: graph.spare_timed.append(capture))

    def _prepare_copy(self, to: torch.Tensor, source: torch.Tensor) -> Call:
        # This is cudaMemcpyAsync. Without `non_blocking`, torch would synchronize the stream after it.
        return partial(to.copy_, source.view(to.shape), non_blocking=True)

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
            cause = str(error).partition("\n")[0]
            if not cause.startswith(("CUDA error", "Triton Error [CUDA]")):
                raise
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
    timing_note = "times are intervals between CUDA events"
    prefers_graphs = True  # a fast GPU runs a token's kernels quicker than Python can launch them

    def __init__(self, index: int = 0) -> None:
        check_requirements(index)
        super().__init__()
        self.memory = torch.device("cuda", index)
        self._setup_stream = torch.cuda.Stream(self.memory)  # for loading, warming up and capturing

    @contextmanager
    def span(self, name: str, awaited: tuple[Place, ...] = (), *, is_brief: bool = False) -> Iterator[None]:
        with (
            torch.cuda.nvtx.range(name),
            super().span(name, awaited, is_brief=is_brief),
        ):  # for Nsight Systems
            yield

    def describe(self, n_streams: int = 1) -> str:
        return f"{self.memory}, {self.hardware()}"

    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.memory)

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        has_bf16 = torch.cuda.get_device_capability(self.memory) >= (8, 0)
        return requested or (torch.float16 if checkpoint == torch.bfloat16 and not has_bf16 else checkpoint)

    def free_memory(self) -> int:
        kept_by_torch = torch.cuda.memory_reserved(self.memory) - torch.cuda.memory_allocated(self.memory)
        return torch.cuda.mem_get_info(self.memory)[0] + kept_by_torch

    def fill(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        with torch.cuda.stream(self._setup_stream):
            tensor.copy_(values)
        self._setup_stream.synchronize()  # nothing else orders this stream with the ones that will read

    def host_buffer(self, shape: Shape, dtype: torch.dtype, *, pinned: bool = True) -> HostBuffer:
        return HostBuffer(torch.zeros(shape, dtype=dtype, pin_memory=pinned), pinned)

    def stream(self, name: str = "stream", *, one_of: int = 1) -> CudaStream:
        return CudaStream(self, name)

    def capture(self, kernels: Sequence[Operation[Call]]) -> CudaGraph:
        return CudaGraph(kernels, self._setup_stream, timed=self.tracer.is_recording)

    def warm_up(self, kernels: Sequence[Operation[Call]]) -> None:
        # CUDA loads a kernel's code on its first launch, which can stall every stream.
        with torch.cuda.stream(self._setup_stream):
            for kernel in kernels:
                kernel.native()
        self._setup_stream.synchronize()

    def _prepare_kernel(self, launch: Launch) -> Bound[Call]:
        with torch.cuda.device(self.memory):
            compiled = launch.kernel.warmup(
                *launch.args,
                **launch.constants,
                grid=launch.grid,
                num_warps=launch.num_warps,
                num_stages=launch.num_stages,
                enable_fp_fusion=True,
            )
            # `kernel[grid](...)` would inspect every argument again on each launch. This does not.
            call = partial(compiled[launch.grid_xyz], *launch.arguments.values())

        def listings() -> dict[str, str]:
            return {
                "IR": without_locations(compiled.asm["ttir"]),
                "PTX": without_debug_lines(compiled.asm["ptx"]),
            }

        return Bound(call, compiled.hash[:8], listings)
