"""The `interpreter` device: Triton's interpreter runs each program as Python, with NumPy.

It has no queue. Every call does its work before it returns, so a wait has nothing to wait for. That
makes it the back end without an asynchronous copy, and the place to put a `print` in a kernel.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
from streamscope.runtime.operations import Operation
from streamscope.tracing.records import StreamKind
from streamscope.tracing.tracer import Times


def triton_is_interpreting() -> bool:
    """Whether TRITON_INTERPRET was set when Triton was imported."""
    return isinstance(tl.sum, InterpretedFunction)


class InterpreterBackend:
    """The methods of `cuda/backend.py` for a device with no queue, on which every event is complete."""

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


class InterpreterDevice(Device):
    """Slow, and in float32 only: for debugging a kernel."""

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

    def _open_backend(self, kind: StreamKind, one_of: int) -> InterpreterBackend:
        return InterpreterBackend(is_timed=self.tracer.is_recording)

    def _prepare_kernel(self, launch: Launch) -> Bound:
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
