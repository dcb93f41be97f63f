"""A tensor as a script sees it: where it says that it is, and how it moves, prints and is made from data."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from streamscope.emulator import legacy_types, memory, pinned_numpy
from streamscope.emulator.copies import called, read_values, to_side
from streamscope.emulator.functions import as_device
from streamscope.emulator.gpu import gpu, unsupported
from streamscope.emulator.memory import CUDA, Unobserved, allocation_of, is_on_device
from streamscope.emulator.streams import StreamContext

_Plain: Any = torch._C.TensorBase
_plain_repr: Any = torch.Tensor.__repr__
_plain_array: Any = torch.Tensor.__array__
_plain_dlpack, _plain_parse_to = torch.Tensor.__dlpack__, torch._C._nn._parse_to
_plain_grouped: Any = torch._C._group_tensors_by_device_and_dtype
_CPU = torch.device("cpu")


def parse_to(*args: Any, **kwargs: Any) -> Any:
    if args and is_on_device(args[0]):
        args = (CUDA, args[0].dtype, *args[1:])
    if "device" in kwargs:
        kwargs["device"] = as_device(kwargs["device"])
    return _plain_parse_to(*map(as_device, args[:1]), *args[1:], **kwargs)


def grouped_by_device(lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """Optimizers and `clip_grad_norm_` learn from this where their tensors are."""
    groups = {}
    for (device, dtype), (members, indices) in _plain_grouped(lists, True).items():
        for place, is_there in ((device, False), (CUDA, True)):
            if chosen := [i for i, each in enumerate(members[0]) if is_on_device(each) == is_there]:
                parts = [each and [each[i] for i in chosen] for each in members]
                groups[place, dtype] = parts, [indices[i] for i in chosen if with_indices]
    return groups


def scatter(tensor: torch.Tensor, devices: Any, sizes: Any, dim: int, streams: Any) -> list[torch.Tensor]:
    """`DataParallel` splits a batch over its devices with this. One device gets all of it."""
    with StreamContext(streams[0] if streams else None):
        return [tensor.cuda(each, non_blocking=True) for each in devices]


def gather(tensors: list[torch.Tensor], dim: int, destination: int) -> torch.Tensor:
    return torch.cat(tensors, dim).to(_CPU if destination == -1 else destination)


def _seen_by_subclass(method: Callable[..., Any]) -> Any:
    """As with torch's own methods. That is how the result gets the subclass."""

    @wraps(method)
    def call(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = type(tensor).__torch_function__
        if (
            type(tensor) is torch.Tensor
            or handler is torch._C._disabled_torch_function_impl
            or not torch._C._is_torch_function_enabled()
        ):
            return method(tensor, *args, **kwargs)
        return handler(call, (type(tensor),), (tensor, *args), kwargs)

    return call


def _always_seen(plain: Callable[[Any], Any]) -> Any:
    """torch turns our mode off while it reads a list, as in `torch.LongTensor([x.argmax()])`."""

    @wraps(plain)
    def number(tensor: Any) -> Any:
        excluding, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
        with excluding(keys.Python, False), excluding(keys.PythonTLSSnapshot, False):
            return plain(tensor)

    return number


class TensorMethods:
    """Each of these replaces the one of `torch.Tensor`, and leaves a host tensor to that."""

    @property
    def device(self: Any) -> Any:
        return CUDA if is_on_device(self) else _Plain.device.__get__(self)

    @property
    def is_cuda(self: Any) -> bool:
        return is_on_device(self)

    @property
    def is_cpu(self: Any) -> bool:
        return not is_on_device(self) and _Plain.is_cpu.__get__(self)

    def get_device(self: Any) -> int:
        return 0 if is_on_device(self) else -1

    @_seen_by_subclass
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        copies = kwargs.pop("copy", False)
        device, dtype, non_blocking, memory_format = parse_to(*args, **kwargs)
        is_there = is_on_device(self)
        goes_there = is_there if device is None else memory.is_cuda(device)
        if goes_there == is_there or device.type == "meta":
            layout = {"memory_format": memory_format} if memory_format else {}
            # With no device, since torch may look this method up again and pass it the same arguments.
            return _Plain.to(self, None if goes_there else device, dtype, copy=copies, **layout)
        if self.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if self.layout != torch.strided:
            raise unsupported("a sparse tensor on the device")
        options = {
            "to_device": goes_there,
            "dtype": dtype,
            "non_blocking": non_blocking,
            "memory_format": memory_format,
        }
        with called("Tensor.to"):
            return to_side(self, options)

    def cuda(self: Any, device: Any = None, non_blocking: bool = False, *, memory_format: Any = None) -> Any:
        if torch.device(device := CUDA if device is None else as_device(device)).type != "cuda":
            raise RuntimeError("Invalid device, must be cuda device")
        with called("Tensor.cuda"):
            return self.to(device, non_blocking=non_blocking, memory_format=memory_format)

    def cpu(self: Any, *, memory_format: Any = None) -> Any:
        with called("Tensor.cpu"):
            return self.to(_CPU, memory_format=memory_format)

    def new(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_on_device(self):
            return _Plain.new(self, *args, **kwargs)
        if len(args) == 1 and not isinstance(args[0], int | torch.Size):
            return args[0].detach() if is_on_device(args[0]) else self.new_tensor(args[0])
        return self.new_empty(*args or [0])

    def type_as(self: Any, other: torch.Tensor) -> Any:
        return self.to(other.device, other.dtype)

    def type(self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            with Unobserved():
                name = _Plain.type(self)
            return name.replace("torch.", "torch.cuda.") if is_on_device(self) else name
        if kind := legacy_types.named(dtype):
            return self.to(CUDA, kind.dtype, *args, **kwargs)
        return _Plain.type(self if isinstance(dtype, torch.dtype) else self.cpu(), dtype, *args, **kwargs)

    def is_pinned(self: Any, device: Any = None) -> bool:
        return memory.is_pinned(self)

    @_seen_by_subclass
    def pin_memory(self: Any, device: Any = None) -> Any:
        if is_on_device(self):
            raise RuntimeError(f"cannot pin '{self.type()}' only dense CPU tensors can be pinned")
        if memory.is_pinned(self):
            return self
        with Unobserved():
            return memory.like(memory.empty_pinned, self).copy_(self)

    def record_stream(self: Any, stream: Any) -> None:
        if not (is_on_device(self) and (allocation := allocation_of(self))):
            raise NotImplementedError(
                "Could not run 'aten::record_stream' with arguments from the 'CPU' backend."
            )
        allocation.recorded_streams.add(stream.queue.order.number)

    def tolist(self: Any) -> Any:
        values = self if gpu.thread.is_printing else read_values(self, "Tensor.tolist")
        with Unobserved():
            return _Plain.tolist(values)

    def numpy(self: Any, *, force: bool = False) -> Any:
        if is_on_device(self) and not force:
            raise TypeError(
                "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor to "
                "host memory first."
            )
        array = _Plain.numpy(self.detach().cpu() if force else self, force=force)
        return pinned_numpy.exposed(array, self.untyped_storage()) if memory.is_pinned(self) else array

    def __array__(self: Any, dtype: Any = None) -> Any:
        return pinned_numpy.for_one_call(_plain_array(self, dtype))

    def data_ptr(self: Any) -> int:
        with torch._C.DisableTorchFunction():
            address: int = _Plain.data_ptr(self)
        if not (address and (allocation := allocation_of(self))):
            return address
        if allocation.is_on_device:
            allocation.is_exposed = True
            return address
        return int(address - allocation.address + allocation.exposed_address())

    __bool__, __complex__, __float__, __index__, __int__ = (
        _always_seen(getattr(_Plain, f"__{each}__")) for each in ("bool", "complex", "float", "index", "int")
    )

    def __repr__(self: Any, **kwargs: Any) -> str:
        if not gpu.thread.is_printing:
            read_values(self, "print")  # the wait. torch then reads the tensor itself, with no modes
        was_printing, gpu.thread.is_printing = gpu.thread.is_printing, True
        try:
            return str(_plain_repr(self, **kwargs))
        finally:
            gpu.thread.is_printing = was_printing

    def __dlpack__(self: Any, **kwargs: Any) -> Any:
        return _plain_dlpack(as_exposed(self), **kwargs)


def as_exposed(tensor: torch.Tensor) -> torch.Tensor:
    """For another library, whose reads and writes we do not see."""
    if is_on_device(tensor):
        raise unsupported("sharing a device tensor with another library")
    if not memory.is_pinned(tensor) or tensor.requires_grad:
        return tensor
    with Unobserved():
        window = pinned_numpy.exposed(
            _Plain.numpy(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())),
            tensor.untyped_storage(),
        )
        storage = torch._C._VariableFunctions.from_numpy(window).untyped_storage()
        return torch.empty(0, dtype=tensor.dtype).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
