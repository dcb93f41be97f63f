"""Which memory a Triton kernel really used. Its arguments do not say: it may use any part of each."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamscope.emulator.memory import Allocation
from streamscope.emulator.pages import LARGE, new_pages
from streamscope.emulator.races import Access, History, Mode
from streamscope.emulator.regions import Numbers, region_between

_MODES: tuple[Mode, ...] = ("reads", "writes", "updates")
_CHUNK = 1 << 16  # cells. As in checks.h
_MOST_SPARE_BYTES = 16 << 20  # of each size

Cells = NDArray[np.uint8]
_spare: dict[int, list[Cells]] = defaultdict(list)  # new memory would cost more than the rest of a launch


def _blank_cells(n_elements: int) -> Cells:
    """For each mode: a flag, and a cell for each element."""
    width = 1 + (1 << (n_elements - 1).bit_length())
    if _spare[width]:
        return _spare[width].pop()
    n_bytes = len(_MODES) * width
    return np.frombuffer(
        bytearray(n_bytes) if n_bytes < LARGE else new_pages(n_bytes, is_sparse=True), np.uint8
    ).reshape(-1, width)


class _Map(NamedTuple):
    history: History
    planes: Cells
    notes: bytearray  # whether two programs met at an element, and then whether each chunk has a mark
    offset: int  # of the first element, in bytes
    element_size: int
    n_elements: int

    def marked_chunks(self, cells: Cells) -> list[tuple[int, Cells]]:
        starts = (i * _CHUNK for i, is_marked in enumerate(self.notes[1:]) if is_marked and cells[0])
        return [(start, cells[1 + start : 1 + min(start + _CHUNK, self.n_elements)]) for start in starts]

    def edges(self, cells: Cells) -> Numbers:
        """Where each run of used bytes starts and ends."""
        parts: list[Any] = []
        for start, chunk in self.marked_chunks(cells):
            if b"\0" in chunk.tobytes():
                parts.append(start + np.flatnonzero(np.diff(chunk != 0, prepend=False, append=False)))
            elif parts and len(parts[-1]) and parts[-1][-1] == start:
                parts[-1][-1] += len(chunk)
            else:
                parts.append([start, start + len(chunk)])
        return np.asarray(self.offset + np.concatenate(parts) * self.element_size)


class Footprints:
    """The kernel marks cells as it runs: see `Footprint` in `compiler/checks.h`."""

    def __init__(
        self, tensors: list[tuple[torch.Tensor, Allocation]], unchecked: Callable[[str], None]
    ) -> None:
        """Each tensor reaches to the end of its allocation."""
        by_history: dict[History, list[torch.Tensor]] = {}
        for tensor, allocation in tensors:
            if tensor.numel():
                by_history.setdefault(allocation.history, []).append(tensor)
        self._maps, self._unchecked, rows = list[_Map](), unchecked, []
        for history, views in by_history.items():
            longest, size = (
                max(views, key=lambda view: view.nbytes),
                min(map(torch.Tensor.element_size, views)),
            )
            planes = _blank_cells(n_elements := longest.nbytes // size)
            notes = bytearray(2 + n_elements // _CHUNK)
            first, step = planes.ctypes.data + 1, planes.shape[1]
            row = [
                longest.data_ptr(),
                longest.nbytes,
                size.bit_length() - 1,
                first,
                first + step,
                first + 2 * step,
            ]
            rows.append([*row, ctypes.addressof(ctypes.c_char.from_buffer(notes))])
            offset = int(longest.storage_offset()) * longest.element_size()
            self._maps.append(_Map(history, planes, notes, offset, size, n_elements))
        self._table = np.array([*rows, [0] * 7], np.uint64)
        self.address = self._table.ctypes.data
        self._first_edges: dict[tuple[History, Mode], Numbers] | None = None
        self.amounts = [0, 0]  # the bytes and FLOP of its last run

    def note_flops(self) -> None:
        """The worker does this after each run, before a graph's next replay can add to them."""
        self.amounts[1], self._table[-1, 2] = int(self._table[-1, 2]), 0

    def __del__(self) -> None:
        for each in self._maps:
            if (len(spare := _spare[each.planes.shape[1]]) + 1) * each.planes.nbytes <= _MOST_SPARE_BYTES:
                for cells in each.planes:
                    for _, chunk in each.marked_chunks(cells):
                        chunk.fill(0)
                    cells[0] = 0
                spare.append(each.planes)

    def accesses(self) -> list[Access]:
        """Each time that the kernel has run. In a graph, the marks of all its replays add up."""
        if self._table[-1, 1]:
            self._unchecked("used memory through an address, and not through one of its tensors")
        for each in self._maps:
            if each.notes[0]:
                self._unchecked(
                    f"has two programs that used one element of {each.history.describe()}, and one wrote it. "
                    "Only atomics can order programs, and the check does not follow those"
                )
        edges = {
            (each.history, mode): each.edges(cells)
            for each in self._maps
            for mode, cells in zip(_MODES, each.planes, strict=True)
            if cells[0]
        }
        # Each byte counts once: a GPU's cache serves the programs that use it again.
        self.amounts[0] = sum(int((now[1::2] - now[::2]).sum()) for now in edges.values())
        first, self._first_edges = self._first_edges, self._first_edges or edges
        return [
            Access(
                history,
                mode if not first or np.array_equal(first.get((history, mode), []), now) else "uses",
                region_between(now),
            )
            for (history, mode), now in edges.items()
        ]
