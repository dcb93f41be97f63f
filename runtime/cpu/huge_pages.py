"""Device memory in pages of 2 MiB, as a GPU's is.

A token reads every weight once. With the usual pages of 4 KiB, translating the addresses would cost about
a tenth of its time. The system supplies a page only when it is first touched, so each is touched here.
Otherwise that would count as the time of whichever kernel came first.
"""

import math
import mmap
import threading
from contextlib import suppress

import torch

from streamscope.common.units import size
from streamscope.runtime.errors import OutOfDeviceMemoryError
from streamscope.runtime.operations import Shape

_PAGE = 2 << 20
_CHUNK = 16 * _PAGE
_SMALLEST = 256 << 10  # anything less stays in the caches
_ALIGNMENT = 64


class HugePages:
    """Cuts tensors from chunks, one after the other. A chunk is freed with the last of its tensors."""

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
