"""Triton's launches, which queue like all the rest, and the driver that its tutorials ask about the GPU."""

import gc
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget

from streamscope.compiler.compile_errors import readable_compile_errors
from streamscope.emulator import memory
from streamscope.emulator.api import CAPABILITY
from streamscope.emulator.footprints import Footprints
from streamscope.emulator.gpu import gpu, unsupported
from streamscope.emulator.memory import CUDA, UNDECIDED, Allocation, PinnedMemory, Unobserved
from streamscope.emulator.queues import Work
from streamscope.profiles.kernel_names import family_of
from streamscope.runtime.launch import Launch
from streamscope.runtime.plain_launch import describe_launch

_CACHE_BYTES = 32 << 20
_programs: set[int] = set()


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
    view = memory.operand(value, allocation).view
    n_elements = max(0, view.untyped_storage().nbytes() // view.element_size() - int(view.storage_offset()))
    tensors.append((view.as_strided((n_elements,), (1,)), allocation))
    return tensors[-1][0]


def _work(launch: Launch) -> Work:
    tensors: list[tuple[torch.Tensor, Allocation]] = []
    args = tuple(_passed(tensors, position, value) for position, value in enumerate(launch.args))
    name, line = launch.kernel.__name__, gpu.recorder.lines.locate()[0]
    footprints = Footprints(tensors, lambda what: gpu.unchecked(f"{name} at {line} {what}."))
    pinned = [each.before_launch for _, each in tensors if isinstance(each, PinnedMemory)]
    launch = replace(launch, args=args, footprints=footprints.address, family=family_of(name))
    with readable_compile_errors(launch.kernel):
        operation = gpu.device.bind(launch)
    if (program := operation.executable[0].program) not in _programs:
        _programs.add(program)
        gc.collect()  # Triton's compiler leaves a copy of the script's variables, tensors included
    return Work(
        operation.info,
        kernel=operation.executable,
        keep_alive=(launch, footprints),
        before_launch=(lambda: [note() for note in pinned]) if pinned else None,
        when_done=footprints.accesses,
    )


class Driver:
    """`triton.runtime.driver.active`."""

    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _properties(self, device: int) -> dict[str, int]:
        """The limits are an A100's, for formulas that need some."""
        limits = {"max_num_regs": 65_536, "max_shared_mem": 166_912, "warpSize": 32}
        return {"multiprocessor_count": gpu.device.n_workers(), **limits}

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 10 * CAPABILITY[0] + CAPABILITY[1], 32)

    def get_active_torch_device(self) -> torch.device:
        return CUDA

    def get_current_device(self) -> int:
        return 0

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(_CACHE_BYTES // 4, dtype=torch.int32, device=CUDA)

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else unsupported(f"the Triton driver's {name}")
