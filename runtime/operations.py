"""What goes on a stream: operations, graphs of them, and the host memory that copies use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from streamscope.tracing.records import OpInfo

Shape = tuple[int, ...]


@dataclass(frozen=True)
class HostBuffer:
    """Host memory. A GPU can copy to or from it while the host goes on only if it is pinned."""

    tensor: torch.Tensor
    pinned: bool


@dataclass(frozen=True, slots=True)
class Operation:
    """One entry of a stream's queue. A kernel is prepared once, and can be enqueued any number of times."""

    info: OpInfo
    index: int  # of `info`, in the tracer's table
    executable: Any  # a kernel with its arguments, in the form that its device launches
    keep_alive: object  # the memory that it uses, which must not be freed while it is queued


class Graph(NamedTuple):
    """Kernels to launch in one call. Their arguments are frozen; only what is in memory can change."""

    kernels: Sequence[Operation]
    executable: Any
