"""The `cpu` device: the same kernels compiled to C, and run by worker threads while the host goes on."""

import math
import mmap
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

import torch

from streamscope.common.host_limits import usable_cores
from streamscope.common.units import counted, size
from streamscope.runtime.cpu.backend import CpuBackend
from streamscope.runtime.cpu.build import Builder
from streamscope.runtime.cpu.native import Command, load_stream_library
from streamscope.runtime.cpu.programs import Programs
from streamscope.runtime.device import Bound, Device
from streamscope.runtime.errors import OutOfDeviceMemoryError
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Graph, Operation, Shape
from streamscope.tracing.records import StreamKind

_FIRST_PROCESS = os.getpid()

_PAGE = 2 << 20
_CHUNK = 16 * _PAGE
_SMALLEST = 256 << 10  # anything less stays in the caches
_ALIGNMENT = 64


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


class HugePages:
    """Device memory in pages of 2 MiB, as a GPU's is.

    A token reads every weight once. With the usual pages of 4 KiB, translating the addresses would cost
    about a tenth of its time. Tensors are cut from chunks, and a chunk is freed with the last of them.
    """

    def __init__(self) -> None:
        self._rest = memoryview(b"")
        self._lock = threading.Lock()  # contexts on different threads may share a device

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        n_bytes = math.prod(shape) * dtype.itemsize
        if n_bytes < _SMALLEST:
            return _touched(torch.empty(shape, dtype=dtype))
        memory = _allocate(n_bytes) if n_bytes > _CHUNK // 4 else self._cut(n_bytes)
        return _touched(torch.frombuffer(memory, dtype=dtype).view(shape))

    def _cut(self, n_bytes: int) -> memoryview:
        with self._lock:
            rest = self._rest if n_bytes <= len(self._rest) else _allocate(_CHUNK)
            self._rest = rest[n_bytes + -n_bytes % _ALIGNMENT :]
        return rest[:n_bytes]


def _touched(tensor: torch.Tensor) -> torch.Tensor:
    """The system supplies a page when it is first touched. That must not count as some kernel's time."""
    pages = tensor.view(-1).view(torch.uint8).numpy()  # torch would write on its thread pool
    pages[:: mmap.PAGESIZE] = pages[-1:] = 0
    return tensor


def _allocate(n_bytes: int) -> memoryview:
    try:
        pages = mmap.mmap(-1, n_bytes + -n_bytes % _PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfDeviceMemoryError(
            f"there is no memory left for a buffer of {size(n_bytes)}. "
            "Use a smaller --context, --ubatch or model."
        ) from error
    with suppress(OSError):  # a system without huge pages gives small ones
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[:n_bytes]
