"""The `interpreter` device: Triton's interpreter runs each program as Python, with NumPy.

It has no queue. Every call does its work before it returns, so a wait has nothing to wait for. That
makes it the back end without an asynchronous copy, and the place to put a `print` in a kernel.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic_ns
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from streamscope.runtime.device import Bound, Device
from streamscope.runtime.errors import DeviceUnavailableError
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Graph, Operation
from streamscope.runtime.stream import Event, Stream
from streamscope.tracing.tracer import Times

Call = Callable[[], object]


def triton_is_interpreting() -> bool:
    """Whether TRITON_INTERPRET was set when Triton was imported."""
    return isinstance(tl.sum, InterpretedFunction)


class InterpreterStream(Stream[Call]):
    def __init__(self, device: "InterpreterDevice", name: str) -> None:
        self._times: deque[tuple[int, int]] = deque()
        super().__init__(device, name)

    def enqueue(self, *operations: Operation[Call]) -> None:
        for operation in operations:  # each takes long, so each is reported as soon as it is done
            super().enqueue(operation)

    def _submit(self, native: Call) -> None:
        start = monotonic_ns()
        native()
        if self._log:
            self._times.append((start, monotonic_ns()))

    def _submit_graph(self, graph: Graph[Call]) -> None:
        for kernel in graph.kernels:
            self._submit(kernel.native)

    def _prepare_copy(self, to: torch.Tensor, source: torch.Tensor) -> Call:
        return lambda: to.copy_(source.view(to.shape))

    def _prepare_wait(self, event: Event) -> Call:
        return lambda: None

    def _record(self) -> None:
        pass

    def _query(self, event: Event) -> bool:
        return True

    def _block_until(self, event: Event) -> None:
        pass

    def _read_times(self) -> Times:
        return Times([time for _ in range(len(self._times)) for time in self._times.popleft()])


class InterpreterDevice(Device[Call]):
    kind = "interpreter"

    def __init__(self) -> None:
        if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
            raise DeviceUnavailableError(
                "Triton 3.6's interpreter cannot run loops under NumPy 2.4 or later. "
                "Use --device cpu, or run: pip install 'numpy<2.4'"
            )
        super().__init__()

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        if requested not in (None, torch.float32):
            raise ValueError("Triton's interpreter gets 16-bit arithmetic wrong: use dtype float32 or auto")
        return torch.float32

    def describe(self, n_streams: int = 1) -> str:
        return "interpreter, synchronous"

    def stream(self, name: str = "stream", *, one_of: int = 1) -> InterpreterStream:
        return InterpreterStream(self, name)

    def _prepare_kernel(self, launch: Launch) -> Bound[Call]:
        def run() -> None:
            with _interpreting():
                InterpretedFunction(launch.kernel.fn)[launch.grid](*launch.args, **launch.constants)

        return Bound(run, f"{launch.kernel.__name__}{list(launch.constants.values())}", dict)


@contextmanager
def _interpreting() -> Iterator[None]:
    """What TRITON_INTERPRET=1 does, for one launch, so that the same process can still compile.

    The variable only decides what `@triton.jit` returns. Here the functions are already decorated, so
    a call to one (`tl.sum` is one) is redirected. The interpreter patches `tl` and does not undo all
    of it, so that is undone too.
    """
    patched = [tl, tl.core, tl.math, tl.core.tensor, tl.core.dtype, tl.core.tensor_descriptor_base]
    originals = [(owner, dict(vars(owner))) for owner in [*patched, triton.JITFunction]]

    def call(function: Any, *args: object, **kwargs: object) -> object:
        return InterpretedFunction(function.fn)(*args, **kwargs)

    triton.JITFunction.__call__ = call
    for name, member in list(vars(tl.core.tensor).items()):
        if isinstance(member, triton.JITFunction):  # as a method, `x.sum()`
            setattr(tl.core.tensor, name, lambda *args, member=member, **kwargs: member(*args, **kwargs))
    try:
        # A kernel computes on masked-off elements too, and a GPU overflows without a word.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Conversion of an array with ndim > 0", DeprecationWarning)
            yield
    finally:
        for owner, original in originals:
            for name, value in list(vars(owner).items()):
                if name not in original:
                    delattr(owner, name)
                elif value is not original[name]:
                    setattr(owner, name, original[name])
