"""The `cpu` device: the same kernels compiled to C, and run by worker threads while the host goes on."""

import os
from collections.abc import Sequence

import torch

from streamscope.common.units import counted
from streamscope.runtime.cpu.backend import CpuBackend
from streamscope.runtime.cpu.build import Builder
from streamscope.runtime.cpu.huge_pages import HugePages
from streamscope.runtime.cpu.native import Command, load_stream_library
from streamscope.runtime.cpu.programs import Programs
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.host_limits import usable_cores
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Graph, Operation, Shape
from streamscope.tracing.records import StreamKind

_FIRST_PROCESS = os.getpid()


class CpuDevice(Device):
    """Each stream has `threads` workers of its own, like a GPU of its own. By default they share the cores.

    `checked` builds kernels that test every access against its tensor's extent.
    """

    kind = "cpu"
    modelled = ("pageable copy",)  # to a CPU all memory is alike

    def __init__(self, threads: int | None = None, *, checked: bool = False) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        super().__init__()
        _avoid_torchs_threads_after_fork()
        self._threads = threads
        builder = Builder()
        self.library = load_stream_library(builder)
        self._programs = Programs(builder, checked=checked)
        self._pages = HugePages()

    def describe(self, n_streams: int = 1) -> str:
        workers = counted(self.n_workers(n_streams), "worker")
        return f"cpu, {workers}" if n_streams == 1 else f"cpu, {n_streams} × {workers}"

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        _avoid_torchs_threads_after_fork()
        return self._pages.empty(shape, dtype)

    def _open_backend(self, kind: StreamKind, one_of: int) -> CpuBackend:
        return CpuBackend(self.library, 1 if kind == "copy" else self.n_workers(one_of))

    def n_workers(self, n_streams: int = 1) -> int:
        return self._threads or max(1, usable_cores() // n_streams)

    def capture(self, kernels: Sequence[Operation]) -> Graph:
        # The commands side by side in one array, which C enqueues without returning to Python.
        return Graph(kernels, (Command * len(kernels))(*(kernel.executable[0] for kernel in kernels)))

    def _prepare_kernel(self, launch: Launch) -> Bound:
        return self._programs.bind(launch)


def _avoid_torchs_threads_after_fork() -> None:
    """torch would wait for ever for its parent's thread pool, while it fills a new context's memory."""
    if os.getpid() != _FIRST_PROCESS:
        torch.set_num_threads(1)
