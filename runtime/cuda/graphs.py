"""CUDA graphs: kernels captured once, and then launched in one call.

No Python runs between a graph's kernels, so the events that time them must be captured too. Where that
does not work, each layer becomes a graph of its own, and is timed from outside.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

import torch

from streamscope.common.defaults import BURST
from streamscope.runtime.cuda.clock import timing_event
from streamscope.runtime.cuda.current import on_stream
from streamscope.runtime.cuda.failures import explaining
from streamscope.runtime.cuda.timing import EventTimer
from streamscope.runtime.operations import Operation

# A kernel with its arguments. Calling it puts the kernel on torch's current stream, and returns.
Launcher = Callable[[], object]


def capture(calls: Sequence[Launcher], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Make the calls, but have what they enqueue go into a graph."""
    with explaining("a CUDA graph"), _without_garbage_collection(), on_stream(stream):
        graph = torch.cuda.CUDAGraph()  # this alone makes a context on the current GPU
        # `with torch.cuda.graph(...)` would synchronize the device, and let other threads spoil this.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        except BaseException:
            # It must still be ended. That may fail, or warn that the graph is empty, and hide this error.
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                graph.capture_end()
            raise
        graph.capture_end()
    return graph


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing an older graph or stream makes calls that a capture forbids."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class MarkedCapture:
    """A graph that records an event before each call's work, and after the last."""

    def __init__(self, calls: Sequence[Launcher], stream: torch.cuda.Stream) -> None:
        self.marks = [timing_event(in_graph=True) for _ in range(len(calls) + 1)]
        marked: list[Launcher] = [self.marks[0].record]
        for call, mark in zip(calls, self.marks[1:], strict=True):
            marked += [call, mark.record]
        self.graph = capture(marked, stream)


def marks_work(work: Launcher, stream: torch.cuda.Stream) -> bool:
    """Whether a replay records its marks afresh, on this GPU and driver. Found by trying."""
    before, after = timing_event(), timing_event()
    try:
        trial = MarkedCapture([work], stream)
        with on_stream(stream):
            trial.graph.replay()
            before.record()
            trial.graph.replay()
            after.record()
            after.synchronize()
            times = [0.0, *(before.elapsed_time(event) for event in [*trial.marks, after])]
    except (RuntimeError, ValueError):
        return False
    return times == sorted(times)


class CudaGraph:
    """A captured graph. Timed as a whole, it can only estimate each kernel's part."""

    def __init__(self, kernels: Sequence[Operation], stream: torch.cuda.Stream) -> None:
        self._calls = [kernel.executable for kernel in kernels]
        # For one token, memory sets the speed.
        self._shares = [max(kernel.info.bytes, 1) for kernel in kernels]
        self.captured = capture(self._calls, stream)

    def replay_timed(self, timer: EventTimer) -> None:
        timer.time(self.captured.replay, self._shares)


class GraphTimedByKernel(CudaGraph):
    """Each replay overwrites a capture's marks, so a capture is used again only once they have been read."""

    def __init__(self, kernels: Sequence[Operation], stream: torch.cuda.Stream) -> None:
        super().__init__(kernels, stream)
        self._stream = stream
        self._spare = [MarkedCapture(self._calls, stream) for _ in range(BURST)]  # none is read during one

    def replay_timed(self, timer: EventTimer) -> None:
        if not self._spare:
            timer.collect()  # the collector has fallen behind, and reading is cheaper than capturing
        marked = self._spare.pop() if self._spare else MarkedCapture(self._calls, self._stream)
        timer.time_marked(marked.graph.replay, marked.marks, lambda: self._spare.append(marked))


class GraphTimedByLayer(CudaGraph):
    """A graph for each layer, for a GPU on which events inside a graph do not work."""

    def __init__(self, kernels: Sequence[Operation], stream: torch.cuda.Stream) -> None:
        super().__init__(kernels, stream)
        layers = groupby(kernels, key=lambda kernel: kernel.info.layer)
        self._layers = [CudaGraph(list(layer), stream) for _, layer in layers]

    def replay_timed(self, timer: EventTimer) -> None:
        for layer in self._layers:
            layer.replay_timed(timer)
