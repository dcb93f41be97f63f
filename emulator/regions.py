"""Which bytes of an allocation an operation uses. Two halves of one buffer have none in common."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Runs = tuple[Numbers, Numbers]  # where each run of bytes starts, and where it ends


class Region(Protocol):
    @property
    def bounds(self) -> tuple[int, int]: ...

    @property
    def n_kept(self) -> int:
        """How many numbers it keeps in memory."""

    def runs(self) -> Runs: ...


class View(NamedTuple):
    """A tensor's elements. In bytes: one run for each index into the outer axes."""

    bounds: tuple[int, int]
    run_length: int
    outer_axes: tuple[tuple[int, int], ...] = ()  # each with its stride and its size
    n_kept: int = 1

    def runs(self) -> Runs:
        starts = np.array([self.bounds[0]])
        for stride, size in self.outer_axes:
            starts = np.add.outer(np.arange(size) * stride, starts).ravel()
        return starts, starts + self.run_length


class Scattered:
    """Bytes that depend on the data. They are worked out only if they might overlap others."""

    def __init__(self, bounds: tuple[int, int], n_kept: int, runs: Callable[[], Runs]) -> None:
        self.bounds, self.n_kept, self.runs = bounds, n_kept, runs


def region_between(edges: Numbers) -> Region:
    """The edges rise, and are each run's start and end in turn."""
    bounds = int(edges[0]), int(edges[-1])
    if len(edges) == 2:
        return View(bounds, bounds[1] - bounds[0])
    return Scattered(bounds, len(edges), lambda: (edges[::2], edges[1::2]))


def view_of(start: int, shape: Sequence[int], strides: Sequence[int], element_size: int) -> View:
    extent, run_length, outer_axes = _layout(shape, strides, element_size)
    return View((start, start + extent), run_length, outer_axes)


def region_of(tensor: torch.Tensor) -> View:
    size = tensor.element_size()
    return view_of(int(tensor.storage_offset()) * size, tensor.size(), tensor.stride(), size)


@lru_cache(maxsize=4096)
def _layout(
    shape: Sequence[int], strides: Sequence[int], size: int
) -> tuple[int, int, tuple[tuple[int, int], ...]]:
    if 0 in shape:
        return 0, 0, ()
    axes = sorted((stride * size, n) for stride, n in zip(strides, shape, strict=True) if n > 1 and stride)
    while axes and axes[0][0] == size:
        size *= axes.pop(0)[1]
    return size + sum(stride * (n - 1) for stride, n in axes), size, tuple(axes)
