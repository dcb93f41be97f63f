"""A stream with no queue. Every call does its work before it returns, so a wait has nothing to wait for."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from time import monotonic_ns
from typing import Any

import torch

from streamscope.runtime.operations import Operation
from streamscope.tracing.tracer import Times


class InterpreterBackend:
    """The methods of `cuda/backend.py` for a device with no asynchronous copy. Every event is complete."""

    capacity = 1  # so that each operation is reported as soon as it is done
    made_current = nullcontext

    def __init__(self, *, is_timed: bool) -> None:
        self._times: deque[tuple[int, int]] = deque(maxlen=None if is_timed else 0)
        self._n_finished = 0
        self.in_flight: deque[Operation] = deque()

    def launch(self, kernel: Callable[[], object]) -> None:
        start = monotonic_ns()
        kernel()
        self._times.append((start, monotonic_ns()))
        self._n_finished += 1

    def launch_graph(self, graph: list[Callable[[], object]]) -> None:
        for kernel in graph:
            self.launch(kernel)

    def copy_async(self, to: torch.Tensor, source: torch.Tensor) -> None:
        self.launch(lambda: to.copy_(source.view(to.shape)))

    def wait_event(self, event: None) -> None:
        self.launch(self.synchronize)

    def synchronize(self, *_: object) -> Any:
        """Nothing is ever left to wait for."""

    record_event = synchronize_event = destroy = synchronize

    def query_event(self, event: None) -> bool:
        return True

    def n_finished(self) -> int:
        return self._n_finished

    def read_times(self) -> Times:
        return Times([time for _ in range(len(self._times)) for time in self._times.popleft()])

    def diagnose(self, error: RuntimeError) -> tuple[str, int | None]:
        raise error  # it comes from the kernel's own launch
