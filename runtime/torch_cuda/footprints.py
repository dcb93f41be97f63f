"""Which memory a Triton kernel really used. Its arguments do not say: it may use any part of each."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray

from streamscope.runtime.torch_cuda.memory import Allocation
from streamscope.runtime.torch_cuda.races import Access, History, Mode
from streamscope.runtime.torch_cuda.regions import Region, Scattered, View

_MODES: tuple[Mode, ...] = ("reads", "writes", "updates")
_MOST_CELLS = 1 << 20  # in a larger tensor, a cell stands for several elements
_MOST_SPARE_BYTES = 16 << 20  # of each size

Cells = NDArray[np.uint8]
_spare: dict[int, list[Cells]] = defaultdict(list)  # new memory would cost more than the rest of a launch


def _blank_cells(last: int) -> Cells:
    """For each mode: a flag, the cells, and at least one more."""
    width = (1 << max(0, last - 1).bit_length()) + 3
    return _spare[width].pop() if _spare[width] else np.zeros((len(_MODES), width), np.uint8)


class Footprints:
    """The kernel marks cells as it runs: see `Footprint` in `cpu/compiler/checks.h`."""

    def __init__(self, tensors: list[tuple[torch.Tensor, Allocation]]) -> None:
        """Each tensor reaches to the end of its allocation."""
        by_history: dict[History, list[torch.Tensor]] = {}
        for tensor, allocation in tensors:
            if tensor.numel():
                by_history.setdefault(allocation.history, []).append(tensor)
        self._maps, rows = [], []
        for history, views in by_history.items():
            longest, element = (
                max(views, key=lambda view: view.nbytes),
                min(view.element_size() for view in views),
            )
            shift = max((element - 1).bit_length(), ((longest.nbytes - 1) // _MOST_CELLS).bit_length())
            cells = _blank_cells(longest.nbytes >> shift)
            first, step = cells.ctypes.data + 1, cells.shape[1]
            rows.append([longest.data_ptr(), longest.nbytes, shift, first, first + step, first + 2 * step])
            offset = int(longest.storage_offset()) * longest.element_size()
            self._maps.append((history, cells, offset, shift, 1 << shift > element))
        self._table = np.array([*rows, [0] * 6], np.uint64)
        self.address = self._table.ctypes.data

    def __del__(self) -> None:
        for _, planes, *_ in self._maps:
            if len(spare := _spare[planes.shape[1]]) * planes.nbytes < _MOST_SPARE_BYTES:
                for cells in planes:
                    if cells[0]:
                        cells.fill(0)
                spare.append(planes)

    def accesses(self) -> list[Access]:
        """Once the kernel has run."""
        return [
            Access(history, mode, _region(cells, offset, shift, is_coarse))
            for history, planes, offset, shift, is_coarse in self._maps
            for mode, cells in zip(_MODES, planes, strict=True)
            if cells[0]
        ]


def _region(cells: Cells, offset: int, shift: int, is_coarse: bool) -> Region:
    """`cells` begins with a flag. A coarse cell at the edge of a run may be shared, so it does not count."""
    marks, edge = cells[1:].tobytes(), int(is_coarse)
    first, stop = marks.find(1), marks.rfind(1) + 1
    if marks.find(0, first) == stop:  # one run, as nearly always
        bounds = offset + (first + edge << shift), offset + (stop - edge << shift)
        return View(bounds, bounds[1] - bounds[0])
    edges = np.flatnonzero(np.diff(cells[1:].view(bool), prepend=False))
    starts, ends = offset + (edges[::2] + edge << shift), offset + (edges[1::2] - edge << shift)
    starts, ends = starts[starts < ends], ends[starts < ends]
    return Scattered((offset + (first << shift), offset + (stop << shift)), lambda: (starts, ends))
