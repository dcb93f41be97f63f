"""The CUDA calls themselves. All that `runtime/stream.py` does on a GPU ends in one of these.

The other devices have a class with the same methods: `cpu/backend.py`, and `interpreter/backend.py`.
"""

import sys
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import torch

from streamscope.runtime.cuda.clock import Clock
from streamscope.runtime.cuda.current import on_stream
from streamscope.runtime.cuda.failures import cause_of_fault
from streamscope.runtime.cuda.graphs import CudaGraph, Launcher
from streamscope.runtime.cuda.timing import EventTimer
from streamscope.runtime.operations import Operation
from streamscope.tracing.tracer import Times


class CudaBackend:
    """One `torch.cuda.Stream`. Only the two methods that synchronize make the host wait."""

    capacity = sys.maxsize  # CUDA does not tell when its queue is full. A launch then blocks

    def __init__(self, stream: torch.cuda.Stream, clock: Clock) -> None:
        self._stream, self._gpu = stream, stream.device.index
        self._timer = EventTimer(stream, clock)
        self._streams_on_others: dict[int, torch.cuda.Stream] = {}  # by GPU
        # The stream keeps these alive until they are known to have run.
        self.in_flight: deque[Operation] = deque()

    def made_current(self) -> AbstractContextManager[object]:
        """Launches and copies name no stream: torch and Triton use the thread's current one."""
        return on_stream(self._stream)

    def launch(self, kernel: Launcher) -> None:
        kernel()  # cuLaunchKernel, through Triton

    def launch_graph(self, graph: CudaGraph) -> None:
        graph.captured.replay()  # cudaGraphLaunch

    def copy_async(self, to: torch.Tensor, source: torch.Tensor) -> None:
        # cudaMemcpyAsync. Without `non_blocking`, torch would synchronize the stream after it.
        with self._stream_beside(source):
            to.copy_(source.view(to.shape), non_blocking=True)

    def synchronize(self) -> None:
        self._stream.synchronize()  # cudaStreamSynchronize: where a profiler finds nearly all of a token

    def record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        event.record(self._stream)  # cudaEventRecord
        return event

    def wait_event(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)  # cudaStreamWaitEvent

    def query_event(self, event: torch.cuda.Event) -> bool:
        with torch.cuda.device(self._gpu):
            return bool(event.query())  # cudaEventQuery

    def synchronize_event(self, event: torch.cuda.Event) -> None:
        with torch.cuda.device(self._gpu):
            event.synchronize()  # cudaEventSynchronize

    def _stream_beside(self, source: torch.Tensor) -> AbstractContextManager[object]:
        """torch runs a copy between two GPUs on the source's current stream, and orders it with ours by two
        events. That must not be the default stream, where it would wait for the caller's own work."""
        if (gpu := source.get_device()) in (-1, self._gpu):
            return nullcontext()
        if gpu not in self._streams_on_others:
            self._streams_on_others[gpu] = torch.cuda.Stream(gpu)
        return torch.cuda.stream(self._streams_on_others[gpu])

    # For the stream's bookkeeping

    def n_finished(self) -> int:
        """How many operations are known to have run."""
        return self._timer.n_read

    def read_times(self) -> Times:
        """The collector's thread calls this, and it must not wait."""
        return self._timer.read()

    def diagnose(self, error: RuntimeError) -> tuple[str, int | None]:
        """A fault's cause, and the operation if that is known. An error that is no fault is raised."""
        return cause_of_fault(error, "a launch"), None

    def destroy(self) -> None:
        # torch's allocator does not know of this stream, and would reuse the memory of its work at once.
        if self.in_flight:
            with suppress(RuntimeError):  # after a fault nothing is running
                self._stream.synchronize()


class TimedCudaBackend(CudaBackend):
    """The same calls for a traced run, each between two events."""

    def launch(self, kernel: Launcher) -> None:
        self._timer.time(kernel)

    def launch_graph(self, graph: CudaGraph) -> None:
        graph.replay_timed(self._timer)

    def copy_async(self, to: torch.Tensor, source: torch.Tensor) -> None:
        self._timer.time(partial(super().copy_async, to, source))

    def wait_event(self, event: torch.cuda.Event) -> None:
        self._timer.time(partial(super().wait_event, event))
