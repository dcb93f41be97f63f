"""Which memory a Triton kernel really used. Its arguments do not say: it may use any part of each."""

import numpy as np
import torch

from streamscope.runtime.torch_cuda.memory import Allocation
from streamscope.runtime.torch_cuda.races import Access, History, Mode
from streamscope.runtime.torch_cuda.regions import Region, Scattered, View

_MODES: tuple[Mode, ...] = ("reads", "writes", "updates")
_MOST_CELLS = 1 << 20  # in a larger tensor, a cell stands for several elements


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
            cells = np.zeros((len(_MODES), 2 + (longest.nbytes >> shift)), np.uint8)
            first, step = cells.ctypes.data + 1, cells.shape[1]
            rows.append([longest.data_ptr(), longest.nbytes, shift, first, first + step, first + 2 * step])
            offset = int(longest.storage_offset()) * longest.element_size()
            self._maps.append((history, cells, offset, shift, 1 << shift > element))
        self._table = np.array([*rows, [0] * 6], np.uint64)
        self.address = self._table.ctypes.data

    def accesses(self) -> list[Access]:
        """Once the kernel has run."""
        return [
            Access(history, mode, _region(cells, offset, shift, is_coarse))
            for history, planes, offset, shift, is_coarse in self._maps
            for mode, cells in zip(_MODES, planes, strict=True)
            if cells[0]
        ]


def _region(
    cells: np.ndarray[tuple[int], np.dtype[np.uint8]], offset: int, shift: int, is_coarse: bool
) -> Region:
    """`cells` begins with a flag. A coarse cell at the edge of a run may be shared, so it does not count."""
    edges = np.flatnonzero(np.diff(cells[1:].view(bool), prepend=False, append=False))
    starts, ends = (offset + (edges[::2] + is_coarse << shift), offset + (edges[1::2] - is_coarse << shift))
    starts, ends = starts[starts < ends], ends[starts < ends]
    bounds = (int(starts[0]), int(ends[-1])) if len(starts) else (0, 0)
    return (
        View(bounds, bounds[1] - bounds[0]) if len(starts) <= 1 else Scattered(bounds, lambda: (starts, ends))
    )
