"""Compiles a launch for a GPU, which need not be there, and reads the result without running it."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from streamscope.compiler.listings import without_debug_lines, without_locations
from streamscope.runtime.cuda.targets import dtype_for
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.interpreter.backend import InterpreterBackend
from streamscope.runtime.interpreter.device import triton_is_interpreting
from streamscope.runtime.launch import Launch
from streamscope.tracing.records import StreamKind

_TENSOR_CORE_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b")


class Resources(NamedTuple):
    registers: int  # for each thread, of at most 255
    spills: int  # bytes of each thread's values that did not fit its registers, and live in slow memory
    shared: int  # bytes of shared memory for each program
    tensor_cores: bool


class Compiled:
    """For the GPU that Triton takes to be the current one. Triton compiles each specialization once."""

    def __init__(self, launch: Launch) -> None:
        self.kernel: Any = launch.kernel.warmup(
            *launch.args,
            **launch.constants,
            grid=launch.grid,
            num_warps=launch.num_warps,
            num_stages=launch.num_stages,
            enable_fp_fusion=True,  # a * b + c as one instruction; Triton's default is about to change
        )
        self.variant: str = self.kernel.hash[:8]

    def listings(self) -> dict[str, str]:
        asm = self.kernel.asm
        return {"IR": without_locations(asm["ttir"]), "PTX": without_debug_lines(asm["ptx"])}

    def resources(self) -> Resources:
        """PTX has any number of registers. Only the machine code shows what became of them."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            dump = subprocess.run(command, capture_output=True, text=True)
        if not (usage := re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", dump.stdout)):
            raise RuntimeError(
                f"{command[0]} cannot read {self.kernel.name}: {dump.stderr.strip()}. "
                "Name a newer one in TRITON_CUOBJDUMP_PATH."
            )
        registers, stack, _, local = map(int, usage.groups())
        has_tensor_cores = bool(_TENSOR_CORE_INSTRUCTION.search(self.kernel.asm["ptx"]))
        return Resources(registers, stack + local, self.kernel.metadata.shared, has_tensor_cores)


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
    """A GPU that is not there: it has no memory and runs nothing, but it notes each launch, to be compiled.

    Triton specializes a kernel on its arguments' types, on which integers are 1 or multiples of 16, and on
    which addresses are aligned. So the way to learn what a GPU would get is to make the real launches. Their
    tensors are torch's "meta" ones, which have a shape and an offset and no elements: any model fits.
    """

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
