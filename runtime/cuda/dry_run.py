"""A GPU that is not there: it has no memory and runs nothing, but it notes each launch, to be compiled.

Triton specializes a kernel on its arguments' types, on which integers are 1 or multiples of 16, and on
which addresses are aligned. So the way to learn what a GPU would get is to make the real launches. Their
tensors are torch's "meta" ones, which have a shape and an offset and no elements: any model fits.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from streamscope.runtime.cuda.compiled import Compiled
from streamscope.runtime.cuda.targets import dtype_for
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.interpreter.backend import InterpreterBackend
from streamscope.runtime.interpreter.device import triton_is_interpreting
from streamscope.runtime.launch import Launch
from streamscope.tracing.records import StreamKind


def compile_for(capability: int, launch: Launch) -> Compiled:
    if triton_is_interpreting():
        raise ValueError(f"TRITON_INTERPRET is set, so nothing can be compiled for sm_{capability}: unset it")
    with _pretending_to_have(capability):
        return Compiled(launch)


@contextmanager
def _pretending_to_have(capability: int) -> Iterator[None]:
    """Triton asks its driver three things before it compiles."""
    stub = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # only a key of its cache, and no real GPU's
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    real = driver._active  # `driver.active` would look for a GPU
    driver.set_active(stub)
    try:
        yield
    finally:
        driver.set_active(real)


class DryRunDevice(Device):
    """Stands in for a GPU of this compute capability, and collects the launches."""

    kind = "cuda"
    memory = torch.device("meta")

    def __init__(self, capability: int) -> None:
        super().__init__()
        self.capability = capability
        self.launches: list[Launch] = []  # all that have been bound

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    def choose_dtype(self, requested: torch.dtype | None, checkpoint: torch.dtype) -> torch.dtype:
        return requested or dtype_for(self.capability, checkpoint)

    def free_memory(self) -> int:
        return sys.maxsize

    def fill(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        pass

    def _open_backend(self, kind: StreamKind, one_of: int) -> InterpreterBackend:
        return _DiscardingBackend(is_timed=False)

    def _prepare_kernel(self, launch: Launch) -> Bound:
        self.launches.append(launch)
        return Bound(None, launch.kernel.__name__, dict)


class _DiscardingBackend(InterpreterBackend):
    capacity = sys.maxsize

    def launch(self, kernel: object) -> None:
        pass
