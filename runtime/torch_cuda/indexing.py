"""An operation with indices uses only the elements that they name, so two streams can share a table."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from streamscope.runtime.torch_cuda.memory import Unobserved
from streamscope.runtime.torch_cuda.queues import Work
from streamscope.runtime.torch_cuda.regions import Runs, Scattered
from streamscope.runtime.torch_cuda.shapes import mapped

_MOST_INDICES = 1 << 16  # with more, the whole tensor counts as used
_aten = torch.ops.aten
# For each, the operation that reads the same elements of its first argument, and how many more that takes.
_READERS: dict[str, tuple[Callable[..., torch.Tensor], int]] = {
    f"aten::{name}": reader
    for names, reader in {
        "index index_put_ _index_put_impl_": (_aten.index, 1),
        "index_select index_copy_ index_add_ index_fill_": (_aten.index_select, 2),
        "gather scatter_ scatter_add_ scatter_reduce_": (_aten.gather, 2),
        "embedding": (_aten.embedding, 1),
        "take put_": (_aten.take, 1),
    }.items()
    for name in names.split()
}


def uses_mask(indices: Sequence[torch.Tensor | None]) -> bool:
    return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)


def narrowed_by_indices(work: Work, position: int, name: str, args: tuple[Any, ...]) -> None:
    """The worker keeps the indices as they are when it runs. `position` is that of the table's access."""
    if name not in _READERS or (function := work.function) is None:
        return
    (read, n_args), table = _READERS[name], args[0]
    rest, sizes = args[1 : 1 + n_args], list[int]()
    mapped(list(rest[-1:]), lambda indices: sizes.append(indices.numel()))
    if sum(sizes) > _MOST_INDICES:
        return
    kept: list[Any] = []
    layout = table.shape, table.stride(), int(table.storage_offset()), table.element_size()

    def run() -> None:
        kept[:] = [mapped(each, torch.clone) for each in rest]
        function()

    work.function, accesses = run, list(work.accesses)
    whole = accesses[position]
    accesses[position] = whole._replace(
        region=Scattered(whole.region.bounds, partial(_runs, read, kept, *layout))
    )
    work.accesses = accesses


def _runs(
    read: Callable[..., torch.Tensor], rest: list[Any], shape: Any, strides: Any, offset: int, size: int
) -> Runs:
    with Unobserved():
        extent = 1 + sum(stride * (n - 1) for stride, n in zip(strides, shape, strict=True))
        elements = torch.arange(offset, offset + extent, device="cpu").as_strided(shape, strides)
        try:
            starts = torch._C.TensorBase.numpy(read(elements, *rest).flatten() * size)
        except (RuntimeError, IndexError, TypeError):  # it failed, or never ran
            starts = torch._C.TensorBase.numpy(elements.new_empty(0))
    return starts, starts + size
