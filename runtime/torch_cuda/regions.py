"""Which bytes of an allocation an operation uses. Two halves of one buffer have none in common."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Runs = tuple[NDArray[np.int64], NDArray[np.int64]]  # where each run of bytes starts, and where it ends


class Region(Protocol):
    @property
    def bounds(self) -> tuple[int, int]: ...

    def runs(self) -> Runs: ...


class View(NamedTuple):
    """A tensor's elements. In bytes: one run for each index into the outer axes."""

    bounds: tuple[int, int]
    run_length: int
    outer_axes: tuple[tuple[int, int], ...] = ()  # each with its stride and its size

    def runs(self) -> Runs:
        starts = np.array([self.bounds[0]])
        for stride, size in self.outer_axes:
            starts = np.add.outer(np.arange(size) * stride, starts).ravel()
        return starts, starts + self.run_length


class Scattered:
    """Bytes that depend on the data. They are worked out only if they might overlap others."""

    def __init__(self, bounds: tuple[int, int], runs: Callable[[], Runs]) -> None:
        self.bounds, self.runs = bounds, runs


def view_of(start: int, shape: Sequence[int], strides: Sequence[int], element_size: int) -> View:
    extent, run_length, outer_axes = _layout(shape, strides, element_size)
    return View((start, start + extent), run_length, outer_axes)


def region_of(tensor: torch.Tensor) -> View:
    size = tensor.element_size()
    return view_of(int(tensor.storage_offset()) * size, tensor.shape, tensor.stride(), size)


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


def overlap(a: Region, b: Region) -> bool:
    if max(a.bounds[0], b.bounds[0]) >= min(a.bounds[1], b.bounds[1]):
        return False
    (starts, ends), (other_starts, other_ends) = a.runs(), b.runs()
    order = np.argsort(starts)
    reach = np.concatenate([[0], np.maximum.accumulate(ends[order])])  # of the first n runs
    return bool((reach[np.searchsorted(starts[order], other_ends)] > other_starts).any())
