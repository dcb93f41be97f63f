"""Where a tensor is. Its storage has a mark if it is on the device or pinned, and none if it is pageable."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from streamscope.common.units import size
from streamscope.runtime.torch_cuda import backward
from streamscope.runtime.torch_cuda.gpu import gpu
from streamscope.runtime.torch_cuda.queues import Queue
from streamscope.runtime.torch_cuda.races import Access, History, Mode, Turn, joined
from streamscope.runtime.torch_cuda.regions import region_of
from streamscope.tracing.script_lines import Spot

CUDA = torch.device("cuda", 0)
_SMALLEST_BLOCK = 512  # of torch's allocator
_MOST_OPERANDS = 16
_storage_of = torch._C.TensorBase.untyped_storage


class Unobserved(AbstractContextManager[None]):
    """Inside this, torch's functions and operations are the plain ones."""

    def __enter__(self) -> None:
        self._guards: tuple[Any, Any] = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in self._guards:
            guard.__exit__(None, None, None)


class Operand(NamedTuple):
    """A tensor as it is at a launch, whatever the script does to its shape or storage afterwards."""

    view: torch.Tensor  # for the worker
    layout: tuple[Any, ...]
    reads: Access | None = None  # None for pageable memory, which no queued work shares with the host
    writes: Access | None = None


class Allocation:
    """The mark. It lives as long as the script holds the memory, since queued work holds only `backing`."""

    n_bytes_in_use = most_bytes_in_use = 0

    def __init__(
        self, plain: torch.Tensor, *, is_on_device: bool, backing: torch.UntypedStorage | None = None
    ) -> None:
        self.is_on_device, self.backing = is_on_device, backing
        self.home: Queue | None = gpu.current if is_on_device and not gpu.captures else None
        self.is_shared = False  # another stream than that has used it
        self.recorded_streams: set[int] = set()
        self.operands: dict[tuple[Any, ...], Operand] = {}  # making one is a good part of a launch's cost
        self.history = History(partial(_described, plain.dtype, plain.shape, gpu.recorder.lines.spot()))
        self.n_bytes = -(-_storage_of(plain).nbytes() // _SMALLEST_BLOCK) * _SMALLEST_BLOCK * is_on_device
        Allocation.n_bytes_in_use += self.n_bytes
        if Allocation.n_bytes_in_use > Allocation.most_bytes_in_use:
            Allocation.most_bytes_in_use = Allocation.n_bytes_in_use

    def __del__(self) -> None:
        type(self).n_bytes_in_use -= self.n_bytes
        if self.is_shared and self.home and (line := gpu.recorder.lines.locate()[0]):
            clock = joined(self.home.order.clock_at_end(), gpu.host_clock)
            turn = Turn("", line, gpu.recorder.now(), clock)
            gpu.check_later(partial(gpu.checker.check_freeing, turn, self.history, self.recorded_streams))

    def access(self, tensor: torch.Tensor, mode: Mode) -> Access:
        return Access(self.history, mode, region_of(tensor))


def _described(dtype: torch.dtype, shape: torch.Size, made: Spot | None) -> str:
    kind = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
    if not made:
        return f"the tensor ({kind})"
    names = " or ".join(f"`{name.removesuffix('[]')}`" for name in made.assigned_names())
    if made.moves_module:
        names = f"a parameter or buffer of {names or 'the module'}"
    return f"{names or 'the tensor'} ({kind}, made at {made.line})"


# Inside one of its functions, torch makes a tensor "where the argument is", which to torch is the CPU. Such a
# tensor has this mark in place of an allocation, and moves to the device if it is ever used there.
UNDECIDED: Any = object()


def mark_of(tensor: torch.Tensor) -> Any:
    try:
        return _storage_of(tensor).__dict__.get("streamscope")
    except (NotImplementedError, RuntimeError):  # it is sparse, or a wrapper
        return None


def set_mark(tensor: torch.Tensor, mark: Any) -> None:
    _storage_of(tensor).__dict__["streamscope"] = mark


def allocation_of(tensor: torch.Tensor) -> Allocation | None:
    with torch._C.DisableTorchFunction():
        mark = mark_of(tensor)
    return None if mark is UNDECIDED else mark


def is_on_device(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor) and (found := allocation_of(value)) is not None and found.is_on_device
    )


def is_pinned(tensor: torch.Tensor) -> bool:
    return (found := allocation_of(tensor)) is not None and not found.is_on_device


# The rest is for use where torch is unobserved.


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    set_mark(tensor, Allocation(tensor, is_on_device=False))
    return tensor


def on_device(plain: torch.Tensor) -> torch.Tensor:
    """The script's tensor for this memory. Its storage is a second one, over the same bytes."""
    backing = _storage_of(plain)
    storage = backing[:] if backing.nbytes() else torch.UntypedStorage(0)
    storage.__dict__["streamscope"] = allocation = Allocation(plain, is_on_device=True, backing=backing)
    operand(plain, allocation, plain)
    return _same_view(plain, storage)


def adopt(tensor: torch.Tensor) -> Allocation:
    set_mark(tensor, allocation := Allocation(tensor, is_on_device=True))
    return allocation


def operand(tensor: torch.Tensor, allocation: Allocation | None, view: torch.Tensor | None = None) -> Operand:
    layout = tensor.shape, tensor.stride(), tensor.dtype
    if allocation is None:
        return Operand(_same_view(tensor, _storage_of(tensor)), layout)
    if allocation.home and allocation.home is not gpu.current:
        allocation.is_shared = True
        if backward.is_running():  # autograd calls record_stream itself
            allocation.recorded_streams.add(gpu.current.order.number)
    key = layout, tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    if (known := allocation.operands.get(key)) is None:
        history, backing, region = allocation.history, allocation.backing, region_of(tensor)
        if view is None:
            view = _same_view(tensor, _storage_of(tensor) if backing is None else backing)
        known = Operand(view, layout, Access(history, "reads", region), Access(history, "writes", region))
        # A view of the script's own storage would keep that alive for ever.
        if backing is not None and len(allocation.operands) < _MOST_OPERANDS:
            allocation.operands[key] = known
    return known


def _same_view(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    view = torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    if tensor.is_conj():
        view = view.conj()
    return torch._neg_view(view) if tensor.is_neg() else view


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    try:
        return torch.empty_strided(shape, strides, dtype=dtype)
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        n_bytes = torch.Size(shape).numel() * dtype.itemsize
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size(n_bytes)}.") from None


def is_cuda(device: torch.device) -> bool:
    if device.type == "cuda" and device.index:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return device.type == "cuda"
