"""The description of one kernel launch: what to run, not yet where or when."""

import inspect
import math
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from streamscope.compiler.listings import with_helpers
from streamscope.tracing.records import KernelFamily, OpInfo

Argument = torch.Tensor | int | float | None | tuple["Argument", ...]

_LARGEST_GRID_SIZE = 2**31 - 1  # a program's id is an int32


class Label(NamedTuple):
    """What the screen calls a launch."""

    name: str
    layer: int | None = None


@dataclass(frozen=True)
class Launch:
    """`kernel[grid](*args, **constants)`, kept as data so that any device can bind it."""

    label: Label
    kernel: Any  # a @triton.jit function
    grid: tuple[int, ...]
    args: tuple[Argument, ...]
    constants: dict[str, int | float] = field(default_factory=dict)

    # The least memory traffic and arithmetic that the job needs. Attention's grows with the tokens
    # already in the cache, a number that only the device holds when the launch is replayed.
    bytes: int = 0
    flops: int = 0
    bytes_per_position: int = 0
    flops_per_position: int = 0

    # For the screen: its colour, and whose it is. On `cpu`, a learner's checked launch has a time limit.
    family: KernelFamily = "small"
    is_learners: bool = False

    # Only a GPU uses these: threads per program (in 32s), and how far ahead a loop loads.
    num_warps: int = 4
    num_stages: int = 2

    # Only `cpu` uses these. A checked launch tests every access, even on a device that does not check
    # others. It also faults at a store to the watched element, which tells what line wrote that.
    checked: bool = False
    watched: torch.Tensor | None = None
    footprints: int | None = None  # the address at which it marks the memory that it uses: see checks.h
    worst_at: str = ""  # a line at which it does the worst that a GPU may do: see worst_case.py

    def __post_init__(self) -> None:
        if not 1 <= len(self.grid) <= 3 or min(self.grid) < 1:
            raise ValueError(f"{self.label.name}: a grid is one to three positive sizes, not {self.grid}")
        if max(self.grid) > _LARGEST_GRID_SIZE or math.prod(self.grid) > sys.maxsize:
            raise ValueError(
                f"{self.label.name}: a grid of {self.grid} has more programs than can be numbered"
            )

    @property
    def grid_xyz(self) -> tuple[int, int, int]:
        x, y, z = (*self.grid, 1, 1)[:3]
        return x, y, z

    @property
    def arguments(self) -> dict[str, Any]:
        """The value of each of the kernel's parameters, in their order."""
        names, values = self.kernel.arg_names, (*self.args, *self.constants.values())
        if len(names) == len(values) and names[len(self.args) :] == list(self.constants):
            return dict(zip(names, values, strict=True))  # the usual case, and much quicker than `bind`
        bound = self.kernel.signature.bind(*self.args, **self.constants)
        bound.apply_defaults()
        return dict(bound.arguments)

    @property
    def source(self) -> str:
        """The kernel, followed by each helper of ours that it calls."""
        return "\n\n".join(inspect.getsource(function.fn) for function in with_helpers(self.kernel))

    def info(self, variant: str) -> OpInfo:
        return OpInfo(
            "kernel",
            self.label.name,
            self.label.layer,
            self.kernel.__name__,
            self.grid_xyz,
            self.bytes,
            self.flops,
            self.bytes_per_position,
            self.flops_per_position,
            variant,
            self.family,
            self.is_learners,
        )


def size_of(*tensors: torch.Tensor | None) -> int:
    """The bytes that these tensors hold together."""
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
