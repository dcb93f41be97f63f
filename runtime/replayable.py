"""Kernels that are bound once and launched in every step: one by one, or as a graph."""

from collections.abc import Sequence

from streamscope.runtime.device import Device
from streamscope.runtime.operations import Graph, Operation
from streamscope.runtime.stream import Stream


class Replayable:
    def __init__(self, device: Device, kernels: Sequence[Operation], *, as_graph: bool) -> None:
        self._device, self.kernels = device, kernels
        self._graph: Graph | None = device.capture(kernels) if as_graph else None
        self._timed_together: Sequence[Operation] = ()

    def launch(self, stream: Stream) -> None:
        if not self._device.tracer.times_each_kernel:  # the same launches, with fewer events between them
            self._timed_together = self._timed_together or self._device.timed_together(
                self.kernels, self._graph
            )
            stream.enqueue(*self._timed_together)
        elif self._graph:
            stream.replay(self._graph)
        else:
            stream.enqueue(*self.kernels)
