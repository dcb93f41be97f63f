"""A tensor as a script sees it: where it says that it is, and how it moves, prints and is made from data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from streamscope.runtime.torch_cuda import memory
from streamscope.runtime.torch_cuda.copies import moved, used_by_host
from streamscope.runtime.torch_cuda.gpu import gpu, unsupported
from streamscope.runtime.torch_cuda.memory import CUDA, UNDECIDED, Unobserved, allocation_of, is_on_device
from streamscope.runtime.torch_cuda.operations import is_inside_device_call
from streamscope.runtime.torch_cuda.pinned_numpy import PinnedArray, from_numpy

_Plain: Any = torch._C.TensorBase
_plain_repr: Any = torch.Tensor.__repr__
_plain_dlpack, _plain_parse_to = torch.Tensor.__dlpack__, torch._C._nn._parse_to
_plain_grouped: Any = torch._C._group_tensors_by_device_and_dtype
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, _Plain.new_tensor}
_CPU = torch.device("cpu")


@contextmanager
def _called(name: str) -> Iterator[None]:
    """Names the waits inside after what the script called."""
    outer = gpu.thread.call_name
    gpu.thread.call_name = outer or name
    try:
        yield
    finally:
        gpu.thread.call_name = outer


def _as_device(value: Any) -> Any:
    """A number alone means that GPU."""
    return torch.device("cuda", value) if type(value) is int else value


def parse_to(*args: Any, **kwargs: Any) -> Any:
    if args and is_on_device(args[0]):
        args = (CUDA, args[0].dtype, *args[1:])
    if "device" in kwargs:
        kwargs["device"] = _as_device(kwargs["device"])
    return _plain_parse_to(*map(_as_device, args[:1]), *args[1:], **kwargs)


def grouped_by_device(lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """Optimizers and `clip_grad_norm_` learn from this where their tensors are."""
    groups = {}
    for (device, dtype), (members, indices) in _plain_grouped(lists, True).items():
        for place, is_there in ((device, False), (CUDA, True)):
            if chosen := [i for i, each in enumerate(members[0]) if is_on_device(each) == is_there]:
                parts = [each and [each[i] for i in chosen] for each in members]
                groups[place, dtype] = parts, [indices[i] for i in chosen if with_indices]
    return groups


class ToCopy(torch.autograd.Function):
    """A gradient goes back to the side that the tensor came from."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        ctx.back = {"to_device": not options["to_device"], "dtype": source.dtype}
        with Unobserved():
            return moved(source, **options)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        if is_on_device(gradient) == ctx.back["to_device"]:
            return gradient, None
        return _to_copy(gradient, ctx.back), None


_to_copy: Any = ToCopy.apply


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
        with _called("Tensor.to"):
            return _to_copy(self, options)

    def cuda(self: Any, device: Any = None, non_blocking: bool = False, *, memory_format: Any = None) -> Any:
        if torch.device(device := CUDA if device is None else _as_device(device)).type != "cuda":
            raise RuntimeError("Invalid device, must be cuda device")
        with _called("Tensor.cuda"):
            return self.to(device, non_blocking=non_blocking, memory_format=memory_format)

    def cpu(self: Any, *, memory_format: Any = None) -> Any:
        with _called("Tensor.cpu"):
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
        if "cuda" in str(dtype):
            raise unsupported("a type such as torch.cuda.FloatTensor")
        return _Plain.type(self if isinstance(dtype, torch.dtype) else self.cpu(), dtype, *args, **kwargs)

    def is_pinned(self: Any, device: Any = None) -> bool:
        return memory.is_pinned(self)

    def pin_memory(self: Any, device: Any = None) -> Any:
        if is_on_device(self):
            raise RuntimeError(f"cannot pin '{self.type()}' only dense CPU tensors can be pinned")
        if memory.is_pinned(self):
            return self
        result = self.clone()
        with Unobserved():
            return memory.pinned(result)

    def record_stream(self: Any, stream: Any) -> None:
        if not (is_on_device(self) and (allocation := allocation_of(self))):
            raise NotImplementedError(
                "Could not run 'aten::record_stream' with arguments from the 'CPU' backend."
            )
        allocation.recorded_streams.add(stream.queue.order.number)

    def tolist(self: Any) -> Any:
        values = self if gpu.thread.is_printing else _values(self, "Tensor.tolist")
        with Unobserved():
            return _Plain.tolist(values)

    def numpy(self: Any, *, force: bool = False) -> Any:
        if is_on_device(self) and not force:
            raise TypeError(
                "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor to "
                "host memory first."
            )
        array = _Plain.numpy(self.detach().cpu() if force else self, force=force)
        if memory.is_pinned(self):
            array = array.view(PinnedArray)
            array.storage = self.untyped_storage()
        return array

    def __repr__(self: Any, **kwargs: Any) -> str:
        if not gpu.thread.is_printing:
            _values(self, "print")  # the wait. torch then reads the tensor itself, with no modes
        was_printing, gpu.thread.is_printing = gpu.thread.is_printing, True
        try:
            return str(_plain_repr(self, **kwargs))
        finally:
            gpu.thread.is_printing = was_printing

    def __dlpack__(self: Any, **kwargs: Any) -> Any:
        if is_on_device(self):
            raise unsupported("sharing a device tensor with another library")
        return _plain_dlpack(self, **kwargs)


def _values(tensor: torch.Tensor, name: str) -> torch.Tensor:
    with Unobserved(), _called(name):
        if is_on_device(tensor):
            return moved(tensor, to_device=False, operator="read")
        used_by_host(name, tensor, allocation_of(tensor))
        return tensor


class Functions(TorchFunctionMode):
    """Notes which of torch's functions the script is in: one function can be many operations."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        thread, kwargs = gpu.thread, kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": _as_device(kwargs["device"])}
        outer, thread.call = thread.call, (function, args, kwargs)
        try:
            if function in _FROM_DATA:
                return _from_data(function, args, kwargs)
            if function is torch._C._nn.one_hot and args and is_on_device(args[0]):
                return _one_hot(*args, **kwargs)
            if function is torch.device and len(args) == 1:
                args = (_as_device(args[0]),)
            if (function is torch.lstm or torch.is_autocast_enabled("cpu")) and is_inside_device_call():
                result = _without_cpu_features(function, args, kwargs)
            else:
                result = function(*args, **kwargs)
            if thread.has_undecided:
                for each in result if isinstance(result, list | tuple) else [result]:
                    _settle(each)
                thread.has_undecided = outer is not None
            return result
        finally:
            thread.call = outer


def _without_cpu_features(function: Any, args: Any, kwargs: Any) -> Any:
    """torch takes the tensors for the CPU's, and would apply its autocast and its own LSTM to them."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(was_enabled and function is not torch.lstm)
    try:
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _settle(result: object) -> None:
    with torch._C.DisableTorchFunction():
        if (
            isinstance(result, torch.Tensor)
            and memory.mark_of(result) is UNDECIDED
            and is_inside_device_call()
        ):
            memory.adopt(result)


def _from_data(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Made on the host and then moved, as torch does it."""
    *owner, data = args or (None,)
    kwargs = dict(kwargs)
    data = kwargs.pop("data", kwargs.pop("obj", data))
    if isinstance(data, PinnedArray):
        data = data.used() if owner or function is torch.tensor else from_numpy(data)
    like = owner[0] if owner else data
    device = kwargs.pop("device", None) or (
        like.device if isinstance(like, torch.Tensor) else _device.CURRENT_DEVICE
    )
    device = torch.device(device or _CPU)
    pins, needs_grad = kwargs.pop("pin_memory", False), kwargs.pop("requires_grad", None)
    with _called(f"torch.{function.__name__}"):
        if isinstance(data, list | tuple):
            data = _read_inside(data)
        result = function(*owner, data, **kwargs, device=device if device.type == "meta" else _CPU).to(device)
    result = result.pin_memory() if pins else result
    return result.requires_grad_() if needs_grad else result


def _read_inside(data: Any) -> Any:
    if isinstance(data, torch.Tensor):
        return _values(data, "")
    is_nested = isinstance(data, list | tuple) and not {int, float, bool}.issuperset(map(type, data))
    return list(map(_read_inside, data)) if is_nested else data


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """The CPU's checks its values first, which would be a wait that a GPU does not have."""
    n_classes = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return torch.zeros(*tensor.shape, n_classes, dtype=torch.long, device=CUDA).scatter_(
        -1, tensor[..., None], 1
    )
