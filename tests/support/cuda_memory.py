"""The double's memory: ordinary tensors, tagged as device or pinned, and usable only as CUDA allows."""

import ctypes
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# What the host may do with a device tensor: nothing that reads or writes an element.
_METADATA = {
    *("__get__", "__getitem__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel"),
    *("size", "split", "stride", "untyped_storage", "view", "is_floating_point"),
}


def kind_of(tensor):
    return getattr(tensor.untyped_storage(), "double_kind", "pageable")


def gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "double_gpu", -1)


class DeviceMemory(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "is_pinned":
            return kind_of(args[0]) == "pinned"
        if name == "get_device":
            return gpu_of(args[0])
        if name == "copy_" and "device" in map(kind_of, args[:2]):
            return self._copy(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            self._cuda.forbid_during_capture("a pinned allocation")
            if (tensor := func(*args, **kwargs)).nbytes > self._cuda.largest_allocation:
                raise RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later")
            self._cuda.contexts.add(self._cuda.current_device())
            self._cuda.frees(tensor.untyped_storage())
            return _tagged(tensor, "pinned")
        if str(kwargs.get("device")).startswith("cuda"):
            assert name == "empty", f"torch.{name} would launch a kernel of torch's own"
            tensor = func(*args, **kwargs | {"device": "cpu"})
            if tensor.nbytes > self._cuda.largest_allocation:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more than there is.")
            _spoil(tensor)
            tensor.untyped_storage().double_gpu = gpu = self._cuda.index_of(kwargs["device"])
            if (
                stream := self._cuda.current_stream(gpu)
            ).queue:  # it may be what that work writes, freed since
                stream.put(partial(_spoil, tensor))
            return _tagged(tensor, "device")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name not in _METADATA and "device" in map(kind_of, tensors):
            raise RuntimeError(f"the host touched device memory, with {name}")
        return func(*args, **kwargs)

    def _copy(self, to, source, non_blocking=False):
        def run():
            with torch._C.DisableTorchFunction():
                to.copy_(source)  # the source is read now, not when the copy was enqueued

        gpus = [gpu for gpu in (gpu_of(source), gpu_of(to)) if gpu >= 0]
        stream, other = (self._cuda.current_stream(gpu) for gpu in (gpus[0], gpus[-1]))
        is_pageable = "pageable" in (kind_of(to), kind_of(source))
        if is_pageable or not non_blocking:
            self._cuda.forbid_during_capture("a blocking copy")
        _order(other, stream)  # as in torch, a copy between GPUs runs on the source's, and both wait
        stream.put(run)
        _order(stream, other)
        if not non_blocking:
            stream.synchronize()
        elif is_pageable and self._cuda.schedule.pageable_copy_blocks():
            stream.run_until(lambda: False)  # in the driver, where torch's sync debug mode does not see it
        return to


def _order(first, second):
    if first is not second:
        (event := torch.cuda.Event()).record(first)
        second.wait_event(event)


def _spoil(tensor):
    ctypes.memset(tensor.data_ptr(), 0xFF, tensor.nbytes)  # NaN, or -1: new memory holds anything


def _tagged(tensor, kind):
    tensor.untyped_storage().double_kind = kind
    return tensor
