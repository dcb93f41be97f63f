"""What works on a storage and not on a tensor: resizing, `torch.save`, `torch.load` and `copy.deepcopy`."""

from functools import partial
from typing import Any

import torch

from streamscope.emulator import memory
from streamscope.emulator.copies import called, moved, used_by_host
from streamscope.emulator.gpu import gpu, unsupported
from streamscope.emulator.memory import Unobserved, mark_of, operand
from streamscope.emulator.queues import Work
from streamscope.emulator.regions import view_of
from streamscope.emulator.shapes import Layout
from streamscope.tracing.records import OpInfo

_COPY = OpInfo("kernel", "copy_", kernel="copy_")
_Storage: Any = torch.UntypedStorage
_plain_getitem, _plain_address = _Storage.__getitem__, _Storage.data_ptr
_plain_clone, _plain_resize, _plain_share = _Storage.clone, _Storage.resize_, _Storage.share_memory_


def _as_bytes(storage: Any) -> torch.Tensor:
    with Unobserved():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_device_storage(storage: Any) -> bool:
    return type(vars(storage).get("streamscope")) is memory.DeviceMemory


class StorageMethods:
    """Each of these replaces the one of `torch.UntypedStorage`."""

    def clone(self: Any) -> Any:
        return _as_bytes(self).clone().untyped_storage() if is_device_storage(self) else _plain_clone(self)

    def cpu(self: Any) -> Any:
        return _as_bytes(self).cpu().untyped_storage()

    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return _as_bytes(self).cuda(device, non_blocking).untyped_storage()

    def data_ptr(self: Any) -> int:
        """The same as its tensors give."""
        is_pinned = type(vars(self).get("streamscope")) is memory.PinnedMemory
        return int(_as_bytes(self).data_ptr() if is_pinned else _plain_address(self))

    def __getitem__(self: Any, index: Any) -> Any:
        if isinstance(index, slice) and is_device_storage(self):
            raise unsupported("a slice of a storage")
        return _plain_getitem(self, index)

    def share_memory_(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self if is_device_storage(self) else _plain_share(self, *args, **kwargs)

    def resize_(self: Any, n_bytes: int) -> Any:
        if not isinstance(vars(self).get("streamscope"), memory.Allocation):
            return _plain_resize(self, n_bytes)
        with Unobserved():
            _move_into(self, _resized_copy(self, n_bytes))
        return self


def resized(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """As `resize_` does it. torch must be unobserved."""
    storage, offset, size = tensor.untyped_storage(), int(tensor.storage_offset()), tensor.element_size()
    n_bytes = view_of(offset * size, layout.shape, layout.strides, size).bounds[1]
    if 0 not in layout.shape and n_bytes > storage.nbytes():
        larger = _resized_copy(storage, n_bytes)
        if hasattr(storage, "_swap_data_ptr_") or torch._C._storage_Use_Count(storage._cdata) > 2:
            _move_into(storage, larger)
        else:  # only this tensor and this variable hold it
            storage = larger
    return tensor.set_(storage, offset, layout.shape, layout.strides)


def empty_outs(outs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """torch cannot resize our memory. So it gets these as `out=`, and `into_outs` copies from them."""
    return {name: torch.empty(0, dtype=each.dtype) for name, each in outs.items()}


def into_outs(outs: dict[str, torch.Tensor], results: Any) -> Any:
    for out, result in zip(outs.values(), results if len(outs) > 1 else [results], strict=True):
        if out.shape != result.shape:
            resized(out, Layout(tuple(result.shape), result.stride(), result.dtype))
        _fill(out, result)
    return tuple(outs.values()) if len(outs) > 1 else out


def _resized_copy(storage: Any, n_bytes: int) -> torch.UntypedStorage:
    empty = memory.empty_on_device if is_device_storage(storage) else memory.empty_pinned
    old, new = _as_bytes(storage)[:n_bytes], empty((n_bytes,), (1,), torch.uint8)
    _fill(new[: len(old)], old)
    return new.untyped_storage()


def _fill(to: torch.Tensor, source: torch.Tensor) -> None:
    if not memory.is_on_device(to):
        used_by_host("resize_", source, mark_of(source))
        to.copy_(source)
    elif to.numel():
        written, read = operand(to, mark_of(to)), operand(source, mark_of(source))
        accesses = list(filter(None, [written.writes, read.reads]))
        work = Work(_COPY, accesses, partial(written.view.copy_, read.view), amounts=(2 * to.nbytes, 0))
        gpu.launch("aten::copy_", lambda: [work])


def _move_into(storage: Any, other: Any) -> None:
    """Every view of the storage follows. Its old memory is freed, as with `del`."""
    if not hasattr(storage, "_swap_data_ptr_"):
        raise unsupported("resizing a storage under its tensors, before torch 2.12,")
    if mark_of(_as_bytes(storage)).backing is None:  # queued work holds this very storage
        gpu.let_all_finish()
    storage._swap_data_ptr_(torch.UntypedStorage(0))
    storage._swap_data_ptr_(other)
    vars(storage)["streamscope"] = vars(other).pop("streamscope")


def saved_as(storage: Any) -> str | None:
    tensor = _as_bytes(storage)
    with Unobserved(), called("torch.save"):
        if not is_device_storage(storage):
            used_by_host("torch.save", tensor, memory.allocation_of(tensor))
            return None
        moved(tensor, to_device=False)  # the wait
    return "cuda:0"


def loaded(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    with Unobserved(), called("torch.load"):
        return moved(_as_bytes(storage), to_device=memory.is_cuda(torch.device(location))).untyped_storage()
