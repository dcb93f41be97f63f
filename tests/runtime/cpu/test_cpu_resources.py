"""What the cpu device takes from the machine: cores and memory."""

import ctypes
import mmap
import os
from pathlib import Path

import pytest
import torch

from streamscope.common import host_limits
from streamscope.runtime.cpu.device import HugePages


@pytest.fixture
def usable_cores(tmp_path, monkeypatch):
    """Of eight cores with two threads each, this process may use six threads, on four cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9})
    monkeypatch.setattr(host_limits, "_SIBLINGS", str(tmp_path / "siblings{}"))
    for cpu in range(16):
        (tmp_path / f"siblings{cpu}").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    (tmp_path / "own").write_text("0::/outer/inner\n")

    def under(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return host_limits.usable_cores(tmp_path, tmp_path / "own")

    return under


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({"outer/inner/cpu.max": "max 100000\n"}, 4),
        ({"outer/inner/cpu.max": "1600000 100000\n"}, 4),
        ({"outer/inner/cpu.max": "max 100000\n", "outer/cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/outer/cpu.cfs_quota_us": "10000\n", "cpu/outer/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_workers_follow_the_physical_cores_and_the_quota(usable_cores, files, expected):
    assert usable_cores(files) == expected


def test_tensors_cut_from_huge_pages_are_aligned_and_never_overlap():
    pages = HugePages()
    sizes = [0, 3, *(1_500_001 + 7 * i for i in range(30)), 20_000_003]
    tensors = [pages.empty((size,), torch.int16).fill_(i) for i, size in enumerate(sizes)]
    assert [len(tensor) for tensor in tensors] == sizes
    assert all((tensor == i).all() and tensor.data_ptr() % 64 == 0 for i, tensor in enumerate(tensors))


def test_a_chunk_is_freed_with_its_last_tensor():
    def mapped_mib():
        return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE") >> 20

    pages, before = HugePages(), mapped_mib()
    for _ in range(500):
        pages.empty((1 << 20,), torch.float32)
    assert mapped_mib() - before < 200


@pytest.mark.parametrize("n_bytes", [200 << 10, 3 << 20, 40 << 20])
def test_new_memory_has_been_touched_so_that_no_kernel_pays_for_that(n_bytes):
    tensor, libc = HugePages().empty((n_bytes,), torch.uint8), ctypes.CDLL(None)
    offset = tensor.data_ptr() % mmap.PAGESIZE
    resident = ctypes.create_string_buffer(-(-(offset + n_bytes) // mmap.PAGESIZE))
    assert libc.mincore(ctypes.c_void_p(tensor.data_ptr() - offset), offset + n_bytes, resident) == 0
    assert all(page & 1 for page in resident.raw)
