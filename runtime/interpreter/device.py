"""The `interpreter` device: the place to put a `print` in a kernel."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from streamscope.runtime.device import Bound, Device
from streamscope.runtime.errors import DeviceUnavailableError
from streamscope.runtime.interpreter.backend import InterpreterBackend
from streamscope.runtime.launch import Launch
from streamscope.tracing.records import StreamKind


def triton_is_interpreting() -> bool:
    """Whether TRITON_INTERPRET was set when Triton was imported."""
    return isinstance(tl.sum, InterpretedFunction)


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
