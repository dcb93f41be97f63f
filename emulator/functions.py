"""Each of torch's functions comes here first. One function can be many operations."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from streamscope.emulator import backward, memory, recurrent
from streamscope.emulator.copies import called, read_values
from streamscope.emulator.gpu import FunctionCall, gpu
from streamscope.emulator.memory import UNDECIDED, is_on_device
from streamscope.emulator.pinned_numpy import PinnedArray, from_numpy
from streamscope.tracing.own_time import own_time, timed

_CPU = torch.device("cpu")
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch._C.TensorBase.new_tensor}
_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_SETITEM = torch._C.TensorBase.__setitem__


def as_device(value: Any) -> Any:
    """A number alone means that GPU."""
    return torch.device("cuda", value) if type(value) is int else value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple) or (
        isinstance(value, list) and value and type(value[0]) not in (int, float)
    ):
        for each in value:
            yield from tensors_in(each)
    elif isinstance(value, dict):
        yield from tensors_in(tuple(value.values()))


def script_asks_for_host() -> bool:
    device = gpu.thread.call.kwargs.get("device") if gpu.thread.call else None
    return device is not None and torch.device(device).type == "cpu"


def is_inside_device_call() -> bool:
    """Whether the script has called one of torch's functions with a tensor that is on the device."""
    thread = gpu.thread
    if thread.backward and thread.call is thread.backward.call:
        thread.backward.follow_node()
        return bool(thread.backward.is_on_device)
    if not thread.call or script_asks_for_host():
        return False
    _, args, kwargs, numbers = thread.call  # in `torch.zeros(n)`, it does not matter where n is
    return any(is_on_device(each) and id(each) not in numbers for each in tensors_in((args, kwargs)))


class Functions(TorchFunctionMode):
    """Notes which function the script is in."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_own = own_time.set_running(False)
        thread, kwargs = gpu.thread, kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": as_device(kwargs["device"])}
        outer, thread.call = thread.call, FunctionCall(function, args, kwargs, set())
        try:
            if function in _FROM_DATA:
                result = _from_data(function, args, kwargs)
            elif function is torch.device and len(args) == 1:
                result = function(as_device(args[0]), **kwargs)
            elif (function in _AS_ON_CUDA or torch.is_autocast_enabled("cpu")) and is_inside_device_call():
                with torch._C._ExcludeDispatchKeyGuard(
                    _CPU_AUTOCAST
                ):  # torch takes the tensors for the CPU's
                    result = _AS_ON_CUDA.get(function, function)(*args, **kwargs)
            else:
                result = function(*args, **kwargs)
            if thread.has_undecided:
                _settle(result)
                thread.has_undecided = outer is not None
            if torch.is_grad_enabled() and getattr(function, "__name__", "") != "__get__":
                backward.note_forward(args[:1] if function is _SETITEM else tensors_in(result))
            return result
        finally:
            thread.call = outer
            own_time.set_running(is_own)


mode = Functions()


def as_script(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the script's own code when torch calls it, as with a hook. torch turns a mode off inside itself."""

    def call(*args: Any, **kwargs: Any) -> Any:
        thread = gpu.thread
        outer, thread.call = (thread.call, thread.has_undecided), None
        try:
            with torch._C._EnableTorchFunction(), mode:
                return function(*args, **kwargs)
        finally:
            thread.call, thread.has_undecided = outer

    return call


def noting_nodes(apply: Any) -> Any:
    """In place of the class method `autograd.Function.apply`, which no mode sees."""

    def noting(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        backward.note_forward(each for each in args if isinstance(each, torch.Tensor))
        backward.note_forward(tensors_in(result := apply.__get__(None, cls)(*args, **kwargs)))
        return result

    return classmethod(noting)


def _settle(result: object) -> None:
    with torch._C.DisableTorchFunction():
        for each in tensors_in(result):
            if memory.mark_of(each) is UNDECIDED and is_inside_device_call():
                memory.adopt(each)


def _from_data(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Made on the host and then moved, as torch does it."""
    *owner, data = args or (None,)
    kwargs = dict(kwargs)
    data = kwargs.pop("data", kwargs.pop("obj", data))
    if isinstance(data, PinnedArray):
        data = data.copy() if owner or function is torch.tensor else from_numpy(data)
    like = owner[0] if owner else data
    device = kwargs.pop("device", None) or (
        like.device if isinstance(like, torch.Tensor) else _device.CURRENT_DEVICE
    )
    device = torch.device(device or _CPU)
    pins, needs_grad = kwargs.pop("pin_memory", False), kwargs.pop("requires_grad", None)
    with called(f"torch.{function.__name__}"):
        make = timed(function, is_own=True)
        result = make(*owner, data, **kwargs, device=device if device.type == "meta" else _CPU).to(device)
    result = result.pin_memory() if pins else result
    return result.requires_grad_() if needs_grad else result


# torch's own code for these asks where a tensor is, and would take the CPU's way.


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """The CPU's checks its values first, which would be a wait that a GPU does not have."""
    n_classes = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return torch.zeros(*tensor.shape, n_classes, dtype=torch.long, device=tensor.device).scatter_(
        -1, tensor[..., None], 1
    )


def _unravel_index(indices: torch.Tensor, shape: Any) -> Any:
    """It calls `torch.tensor`, which works on the device only where our mode is on."""
    return as_script(torch.functional._unravel_index)(indices, shape).unbind(-1)


def _attention(*args: Any, **kwargs: Any) -> Any:
    """A script may allow only kernels that the CPU lacks."""
    of_cpu = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    with nullcontext() if torch.backends.cuda.math_sdp_enabled() else sdpa_kernel(of_cpu):
        return torch._C._nn.scaled_dot_product_attention(*args, **kwargs)


def _with_second_on_host(function: Callable[..., Any], *args: Any) -> Any:
    """The lengths of packed sequences never leave the host."""
    if is_on_device(args[1]):
        raise RuntimeError(
            "'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor"
        )
    values, lengths = function(*args)
    memory.set_mark(lengths, None)
    return values, lengths


def ctc_loss(scores: torch.Tensor, targets: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Its lengths are read by the host, from either side."""

    def read(value: Any) -> Any:
        return read_values(value, "ctc_loss").flatten().tolist() if isinstance(value, torch.Tensor) else value

    if is_on_device(scores):
        targets, args = targets.cuda(), tuple(map(read, args))
        kwargs = {name: read(value) for name, value in kwargs.items()}
    return torch._C._VariableFunctions.ctc_loss(scores, targets, *args, **kwargs)


_AS_ON_CUDA: dict[Any, Callable[..., Any]] = {
    torch._C._nn.one_hot: _one_hot,
    torch._C._nn.scaled_dot_product_attention: _attention,
    **{each: as_script(partial(recurrent.run, each)) for each in recurrent.FUNCTIONS},
    torch.unravel_index: _unravel_index,
    **{
        each: partial(_with_second_on_host, each)
        for each in (torch._pack_padded_sequence, torch._pad_packed_sequence)
    },
}
