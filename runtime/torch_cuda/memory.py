"""Where a tensor is. Its storage has a mark if it is on the device or pinned, and none if it is pageable."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from streamscope.common.units import size
from streamscope.runtime.torch_cuda.gpu import gpu
from streamscope.runtime.torch_cuda.queues import Queue
from streamscope.runtime.torch_cuda.races import Access, History, Mode, Turn, joined
from streamscope.runtime.torch_cuda.regions import region_of

CUDA = torch.device("cuda", 0)
_SMALLEST_BLOCK = 512  # of torch's allocator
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


class Allocation:
    """The mark. It lives as long as the script holds the memory, since queued work holds only `backing`."""

    n_bytes_in_use = most_bytes_in_use = 0

    def __init__(
        self, like: torch.Tensor, *, is_on_device: bool, backing: torch.UntypedStorage | None = None
    ) -> None:
        self.is_on_device, self.backing = is_on_device, backing
        self.home: Queue | None = gpu.current if is_on_device and not gpu.captures else None
        self.is_shared = False  # another stream than that has used it
        self.recorded_streams: set[int] = set()
        self.history = History(partial(_described, like.dtype, like.shape, gpu.recorder.lines.locate()[0]))
        self.n_bytes = -(-_storage_of(like).nbytes() // _SMALLEST_BLOCK) * _SMALLEST_BLOCK * is_on_device
        Allocation.n_bytes_in_use += self.n_bytes
        Allocation.most_bytes_in_use = max(Allocation.most_bytes_in_use, Allocation.n_bytes_in_use)

    def __del__(self) -> None:
        type(self).n_bytes_in_use -= self.n_bytes
        if self.is_shared and self.home and (line := gpu.recorder.lines.locate()[0]):
            clock = joined(self.home.order.clock_at_end(), gpu.host_clock)
            turn = Turn("", line, gpu.recorder.now(), clock)
            gpu.check_later(partial(gpu.checker.check_freeing, turn, self.history, self.recorded_streams))

    def note_stream(self) -> None:
        if self.home and self.home is not gpu.current:
            self.is_shared = True

    def access(self, tensor: torch.Tensor, mode: Mode) -> Access:
        self.note_stream()
        return Access(self.history, mode, region_of(tensor))


def _described(dtype: torch.dtype, shape: torch.Size, line: str) -> str:
    names = " or ".join(f"`{name.removesuffix('[]')}`" for name in gpu.recorder.lines.assigned_at(line))
    return f"{names or 'the tensor'} ({str(dtype).removeprefix('torch.')}{list(shape)}, made at {line})"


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
    tensor = _same_view(plain, backing[:] if backing.nbytes() else torch.UntypedStorage(0))
    set_mark(tensor, Allocation(plain, is_on_device=True, backing=backing))
    return tensor


def adopt(tensor: torch.Tensor) -> Allocation:
    set_mark(tensor, allocation := Allocation(tensor, is_on_device=True))
    return allocation


def for_worker(tensor: torch.Tensor, allocation: Allocation | None) -> torch.Tensor:
    """The same elements, whatever the script does to its own tensor's shape or storage after the launch."""
    backing = allocation.backing if allocation else None
    return _same_view(tensor, _storage_of(tensor) if backing is None else backing)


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
