"""Memory straight from the system, which supplies a page only when it is first touched.

So a result costs nothing while it is only queued. And Linux can say which pages some code has touched.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from streamscope.common.host_limits import IS_LINUX
from streamscope.emulator.regions import Region, region_between

LARGE = 128 << 10  # anything less is faster from malloc
_PAGE_TABLE = Path("/proc/self/pagemap")  # 8 bytes for each page. The top bit says that it is mapped
_MAY_MOVE = 1
SHOWS_TOUCHES = IS_LINUX and _PAGE_TABLE.exists()
if IS_LINUX:
    _libc = ctypes.CDLL(None)
    _libc.mremap.restype = ctypes.c_ssize_t
    _libc.mremap.argtypes = _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def new_pages(n_bytes: int, *, is_shared: bool = False, is_sparse: bool = False) -> mmap.mmap:
    if not IS_LINUX:
        return mmap.mmap(-1, n_bytes)
    pages = mmap.mmap(-1, n_bytes, flags=mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE)
    with suppress(OSError):  # a system without huge pages gives small ones
        pages.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
    return pages


def give_back(storage: Any) -> None:
    """Of private pages from `new_pages`. They keep their addresses, and lose their values."""
    if IS_LINUX:
        _libc.madvise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


class Window:
    """A second address for the same memory. Code that we cannot see into gets this one.

    If the memory is not shared, or the system does not say, it is the first, and counts as always touched.
    """

    def __init__(self, address: int, n_bytes: int) -> None:
        second = _libc.mremap(address, 0, n_bytes, _MAY_MOVE) if SHOWS_TOUCHES else -1
        self._is_second, self._n_bytes = second != -1, n_bytes
        self.address: int = second if self._is_second else address

    def __del__(self) -> None:
        if self._is_second and _libc:
            _libc.munmap(self.address, self._n_bytes)

    def take_touched(self) -> Region | None:
        """The pages that were touched since the last call."""
        is_touched = np.ones(-(-self._n_bytes // mmap.PAGESIZE), bool)
        if self._is_second:
            with _PAGE_TABLE.open("rb", buffering=0) as table:
                entries = os.pread(table.fileno(), 8 * len(is_touched), 8 * (self.address // mmap.PAGESIZE))
            if not (is_touched := np.frombuffer(entries, np.int64) < 0).any():
                return None
            _libc.madvise(self.address, self._n_bytes, mmap.MADV_DONTNEED)  # the bytes stay
        return region_between(
            np.flatnonzero(np.diff(is_touched, prepend=False, append=False)) * mmap.PAGESIZE
        )
