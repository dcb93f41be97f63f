"""What goes on a stream: operations, graphs of them, and the host memory that copies use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from streamscope.tracing.records import OpInfo

Shape = tuple[int, ...]
Native = TypeVar("Native")  # an operation in the form that one device runs


@dataclass(frozen=True)
class HostBuffer:
    """Host memory. A GPU can copy to or from it behind the host's back only if it is pinned."""

    tensor: torch.Tensor
    pinned: bool

    def __getitem__(self, rows: slice) -> "HostBuffer":
        return HostBuffer(self.tensor[rows], self.pinned)


@dataclass(frozen=True, slots=True)
class Operation(Generic[Native]):
    """A kernel, copy or wait, prepared once and ready to be enqueued any number of times."""

    info: OpInfo
    index: int  # of `info`, in the tracer's table
    native: Native
    needs: object  # the memory that it uses, which must outlive each run of it


class Graph(Generic[Native]):
    """Kernels with all their addresses and arguments frozen. Only what is in memory can change."""

    def __init__(self, kernels: Sequence[Operation[Native]]) -> None:
        if any(kernel.info.kind != "kernel" for kernel in kernels):
            raise ValueError("a graph holds only kernels: enqueue copies and waits around it")
        self.kernels = tuple(kernels)
