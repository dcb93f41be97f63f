"""An operation with indices uses only the elements that they name, so two streams can share a table."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from streamscope.emulator.memory import Unobserved
from streamscope.emulator.queues import Work
from streamscope.emulator.races import Access
from streamscope.emulator.regions import Runs, Scattered, view_of
from streamscope.emulator.shapes import mapped

_BYTES_FOR_AN_INDEX = 32  # its copy, and what the check makes of it

Indices = Sequence[torch.Tensor | None]  # as in `x[...]`: one for each axis, with None for all of it


def _along(shape: torch.Size, axis: int, index: torch.Tensor) -> Indices:
    return [*[None] * (axis % len(shape)), index]


def _gathered(shape: torch.Size, axis: int, index: torch.Tensor) -> Indices:
    others = torch.meshgrid(*map(torch.arange, index.shape or [1]), indexing="ij")
    return [index if i == axis % len(shape) else each for i, each in enumerate(others)]


def _flat(shape: torch.Size, index: torch.Tensor) -> Indices:
    return torch.unravel_index(index % shape.numel(), shape)


# For each, how to write it as `x[...]`, and how many arguments after the first that takes.
_AS_INDICES: dict[str, tuple[Callable[..., Indices], int]] = {
    f"aten::{name}": way
    for names, way in dict[str, Any](
        {
            "index index_put_ _index_put_impl_": (lambda shape, indices: indices, 1),
            "index_select index_copy_ index_add_ index_fill_ index_reduce_": (_along, 2),
            "gather scatter_ scatter_add_ scatter_reduce_": (_gathered, 2),
            "embedding": (lambda shape, index: [index], 1),
            "take put_": (_flat, 1),
        }
    ).items()
    for name in names.split()
}


def uses_mask(indices: Indices) -> bool:
    return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)


def narrowed_by_indices(work: Work, position: int, name: str, args: tuple[Any, ...]) -> None:
    """The worker keeps the indices as they are when it runs. `position` is that of the table's access."""
    if name not in _AS_INDICES or (function := work.function) is None or not args[0].dim():
        return
    (as_indices, n_args), table = _AS_INDICES[name], args[0]
    rest, sizes, kept = args[1 : 1 + n_args], list[int](), list[Any]()
    mapped(rest[-1], lambda index: sizes.append(index.numel()))
    layout = table.shape, table.stride(), int(table.storage_offset()), table.element_size()
    others = list(work.accesses)
    whole = others.pop(position)

    def run() -> None:
        kept.append([mapped(each, torch.clone) for each in rest])
        function()

    def accesses() -> list[Access]:
        runs = partial(_runs, partial(as_indices, layout[0], *kept.pop(0)), *layout)
        return [*others, whole._replace(region=Scattered(whole.region.bounds, sum(sizes), runs))]

    work.n_held_bytes = _BYTES_FOR_AN_INDEX * sum(sizes)
    work.function, work.accesses, work.when_done = run, others, accesses


def _runs(
    indices: Callable[[], Indices], shape: torch.Size, strides: tuple[int, ...], offset: int, size: int
) -> Runs:
    """This takes time in proportion to the indices, however large the table is."""
    with Unobserved():
        by_axis: list[torch.Tensor | None] = []
        for each in indices():
            by_axis += each.nonzero().unbind(1) if each is not None and uses_mask([each]) else [each]
        named = {
            i: torch._C.TensorBase.numpy(each.long()) for i, each in enumerate(by_axis) if each is not None
        }
    firsts = np.unique(sum(each % shape[axis] * strides[axis] for axis, each in named.items()))
    rest = [axis for axis in range(len(shape)) if axis not in named]
    part = view_of(offset * size, tuple(shape[i] for i in rest), tuple(strides[i] for i in rest), size)
    starts = np.add.outer(firsts * size, part.runs()[0]).ravel()
    return starts, starts + part.run_length
