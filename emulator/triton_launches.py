"""Triton's launches, which queue like all the rest. Only these need the `cpu` device, and so Linux."""

import gc
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import triton

from streamscope.compiler.compile_errors import readable_compile_errors
from streamscope.emulator import memory
from streamscope.emulator.footprints import Footprints
from streamscope.emulator.gpu import gpu, unsupported
from streamscope.emulator.memory import UNDECIDED, Allocation, PinnedMemory, Unobserved
from streamscope.emulator.queues import Work
from streamscope.profiles.kernel_names import family_of
from streamscope.runtime.cpu.backend import open_ring
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.cpu.native import Commands
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Launch
from streamscope.runtime.plain_launch import describe_launch

_DOT = re.compile(r"tt\.dot [^:]*?(= tf32 )?: tensor<[\dx]+([a-z]+\d+)")
_DTYPES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8": "float8",
    "i8": "int8",
}
_dtypes: dict[str, str] = {}  # of each compiled variant's products


class CompiledKernel:
    """What `warmup` and a launch return. A CPU has no limit on registers or shared memory, so a kernel is
    said to need the least that formulas of occupancy can divide by."""

    n_regs, n_spills = 1, 0

    def __init__(self, kernel: Any, launch: Launch | None) -> None:
        self._kernel, self._constants, self.name = kernel, launch.constants if launch else {}, kernel.__name__
        self.metadata = SimpleNamespace(shared=1, name=self.name, num_warps=launch and launch.num_warps)

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, stream: Any = None) -> None:
            if stream is not None:
                raise unsupported("a compiled kernel's stream argument")
            later = self._kernel.arg_names[len(args) :]
            run(
                self._kernel,
                *args,
                grid=grid,
                warmup=False,
                **{name: self._constants[name] for name in later},
            )

        return launch

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else unsupported(f"a compiled kernel's {name}")


def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> CompiledKernel:
    """In place of `JITFunction.run`."""
    described: list[Launch | None] = []

    def prepare() -> list[Work]:
        described.append(launch := describe_launch(kernel, grid or (1,), args, keywords))
        with Unobserved():
            return [_work(launch)] if launch and not warmup else []

    gpu.launch(kernel.__name__, prepare)
    return CompiledKernel(kernel, described[0])


def _passed(tensors: list[tuple[torch.Tensor, Allocation]], position: int, value: Any) -> Any:
    """An argument as the kernel gets it. The tensors in it are added to the list."""
    if isinstance(value, tuple):
        return tuple(_passed(tensors, position, each) for each in value)
    if isinstance(value, triton.TensorWrapper):
        return triton.reinterpret(_passed(tensors, position, value.base), value.dtype)
    if not isinstance(value, torch.Tensor):
        return value
    allocation = memory.adopt(value) if memory.mark_of(value) is UNDECIDED else memory.mark_of(value)
    if not allocation:
        raise ValueError(f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)")
    # A kernel gets only an address, from which it may go on to the end of the allocation.
    known = memory.operand(value, allocation)
    if (rest := allocation.operands.get(key := (known.view.dtype, known.view.storage_offset()))) is None:
        view = known.view
        n_elements = view.untyped_storage().nbytes() // view.element_size() - int(view.storage_offset())
        rest = known._replace(view=view.as_strided((max(0, n_elements),), (1,)))
        allocation.remember(key, rest)
    tensors.append((rest.view, allocation))
    return rest.view


def _work(launch: Launch) -> Work:
    tensors: list[tuple[torch.Tensor, Allocation]] = []
    args = tuple(_passed(tensors, position, value) for position, value in enumerate(launch.args))
    name, line = launch.kernel.__name__, gpu.recorder.lines.locate()[0]
    footprints = Footprints(tensors, lambda what: gpu.unchecked(f"{name} at {line} {what}."))
    pinned = [each.before_launch for _, each in tensors if isinstance(each, PinnedMemory)]
    launch = replace(launch, args=args, footprints=footprints.address, family=family_of(name))
    with readable_compile_errors(launch.kernel):
        operation = _device().bind(launch)
    if (variant := operation.info.variant) not in _dtypes:
        _dtypes[variant] = _dtype_of_dots(_device()._prepare_kernel(launch).listings().get("IR", ""))
        gc.collect()  # Triton's compiler leaves a copy of the script's variables, tensors included
    dtype = _dtypes[variant]
    family = "product" if dtype and launch.family == "small" else launch.family
    return Work(
        operation.info._replace(dtype=dtype, family=family),
        function=partial(_run_kernel, operation.executable, footprints),
        keep_alive=(launch, footprints),
        before_launch=(lambda: [note() for note in pinned]) if pinned else None,
        when_done=footprints.accesses,
        amounts=footprints.amounts,
    )


def _dtype_of_dots(ir: str) -> str:
    """Unlike torch, Triton multiplies float32 as TF32 unless it is told not to."""
    if not (dot := _DOT.search(ir)):
        return ""
    return "tf32" if dot[1] and dot[2] == "f32" else _DTYPES.get(dot[2], "")


@cache
def _device() -> CpuDevice:
    (device := CpuDevice(gpu.n_workers, checked=True)).trace(gpu.recorder)
    return device


@cache
def _ring(worker: int) -> Any:
    return open_ring(_device().library, gpu.n_workers)


def _run_kernel(kernel: Commands, footprints: Footprints) -> None:
    """The stream's worker hands the programs to threads in C, and waits for them."""
    if fault := _device().library.stream_run(_ring(threading.get_ident()), kernel):
        raise KernelFaultError(fault.decode())
    footprints.note_flops()
