"""Each of torch's operations comes here. One on the device is queued; one that needs data waits."""

from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _python_dispatch

from streamscope.runtime.torch_cuda import backward, memory, seeds
from streamscope.runtime.torch_cuda.copies import call_name, copy, moved
from streamscope.runtime.torch_cuda.gpu import gpu, unsupported
from streamscope.runtime.torch_cuda.indexing import uses_mask
from streamscope.runtime.torch_cuda.launches import Launch, resized
from streamscope.runtime.torch_cuda.memory import UNDECIDED, Allocation, mark_of
from streamscope.runtime.torch_cuda.shapes import (
    Arguments,
    Call,
    Layout,
    mapped,
    parse,
    schema_of,
)

aten = torch.ops.aten
_CPU = torch.device("cpu")
_NO_MEMORY, _READ_NUMBER = aten._efficientzerotensor.default, aten._local_scalar_dense.default
_MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"


class Operations(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch.compile, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return _dispatch(op, (args, kwargs or {}))


mode = Operations()  # type: ignore[no-untyped-call]


def _dispatch(op: OpOverload, arguments: Arguments) -> Any:
    if op is _NO_MEMORY:
        op = aten.zeros.default
    (args, kwargs), call = arguments, parse(op, arguments)
    schema, marks = call.schema, list(map(mark_of, call.tensors))
    has_device_input = any(map(_is_device, marks))
    device, pins = kwargs.get("device"), kwargs.get("pin_memory")
    asks_for_device = device is not None and memory.is_cuda(device)
    if pins and (asks_for_device or (has_device_input and not _script_asks_for_host())):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if asks_for_device or pins:
        call = parse(op, (args, kwargs | {"device": _CPU, "pin_memory": False}))

    if key := _decomposition(op, is_on_device=has_device_input or asks_for_device):
        _python_dispatch._push_mode(mode)
        try:
            return op._op_dk(key, *args, **kwargs)
        finally:
            _python_dispatch._pop_mode()
    if schema.is_view:
        return _view(op, call.arguments, marks)
    # `zeros_like(x, device="cpu")`. torch's own code also says "cpu" when it means "where x is".
    leaves_device = device is not None and (
        device.type == "meta" or (not schema.reads_arguments and _script_asks_for_host())
    )
    if not (asks_for_device or has_device_input) or leaves_device:
        result = _on_host(call, marks)
        return memory.pinned(result) if pins else result
    backward.follow_forward_stream()
    return _on_device(call, marks)


def _is_device(mark: Any) -> bool:
    return type(mark) is Allocation and mark.is_on_device


@cache
def _decomposition(op: OpOverload, *, is_on_device: bool) -> DispatchKey | None:
    """The key of an implementation in terms of other operations, if that is what should run."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    if has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU):  # as under inference_mode
        return DispatchKey.CompositeImplicitAutograd
    # One that is random must end in operations that take a generator. A custom one may launch kernels.
    is_unseeded = torch.Tag.nondeterministic_seeded in op.tags and not schema_of(op).has_generator
    if (
        is_on_device
        and (is_unseeded or op.namespace != "aten")
        and has(DispatchKey.CompositeExplicitAutograd)
    ):
        return DispatchKey.CompositeExplicitAutograd
    return None


def _script_asks_for_host() -> bool:
    device = gpu.thread.call[2].get("device") if gpu.thread.call else None
    return device is not None and torch.device(device).type == "cpu"


def is_inside_device_call() -> bool:
    """Whether the script has called one of torch's functions with a tensor that is on the device."""
    if not gpu.thread.call or _script_asks_for_host():
        return False
    _, args, kwargs = gpu.thread.call
    values = (
        each
        for value in (*args, *kwargs.values())
        for each in (value if isinstance(value, list | tuple) else [value])
    )
    return any(map(memory.is_on_device, values))


def _view(op: OpOverload, arguments: Arguments, marks: list[Any]) -> Any:
    args, kwargs = arguments
    if op is aten.resize_.default and isinstance(marks[0], Allocation):
        wanted = torch.empty(
            args[1], dtype=args[0].dtype, device="meta", memory_format=kwargs.get("memory_format")
        )
        return resized(args[0], marks[0], Layout(tuple(wanted.shape), wanted.stride(), wanted.dtype))
    return op(*args, **kwargs)


def _on_host(call: Call, marks: list[Any]) -> Any:
    (args, kwargs), schema = call.arguments, call.schema
    seeds.check(kwargs.get("generator"), is_for_device=False)
    accesses = [
        mark.access(tensor, "writes" if name in schema.written else "reads")
        for name, tensor, mark in zip(call.names, call.tensors, marks, strict=True)
        if isinstance(mark, Allocation) and schema.reads_arguments
    ]
    if accesses:
        gpu.used_by_host(call_name(schema.name), accesses)
    result = call.op(*args, **kwargs)
    if all(mark is UNDECIDED for mark in marks) and (marks or is_inside_device_call()):
        gpu.thread.has_undecided = True
        mapped(result, _leave_undecided)
    return result


def _leave_undecided(tensor: torch.Tensor) -> None:
    if tensor.layout == torch.strided:
        memory.set_mark(tensor, UNDECIDED)


def _on_device(call: Call, marks: list[Any]) -> Any:
    (args, kwargs), op = call.arguments, call.op
    for i, tensor in enumerate(call.tensors):
        if marks[i] is UNDECIDED:  # two of them may share a storage
            marks[i] = memory.adopt(tensor) if mark_of(tensor) is UNDECIDED else mark_of(tensor)
    is_there = list(map(_is_device, marks))
    if op is _READ_NUMBER:
        return moved(args[0], to_device=False, operator="aten::item").item()
    if not all(is_there):
        if op is aten.copy_.default:
            is_value = call_name("") == "Tensor.__setitem__" and not args[1].dim()
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
            copy(
                args[0], args[1], non_blocking=non_blocking, operator="upload" if is_value else "aten::copy_"
            )
            return args[0]
        if op is aten._to_copy.default:
            return moved(
                args[0],
                to_device=True,
                dtype=kwargs.get("dtype"),
                non_blocking=kwargs.get("non_blocking", False),
            )
        _take_from_host(call, marks)
    launch = Launch(call, marks)
    if operator := _needs_data(call, is_there):
        return launch.run_and_wait(operator)
    gpu.launch(call.schema.name, launch.prepare)
    return launch.result


def _take_from_host(call: Call, marks: list[Any]) -> None:
    """Replaces the tensors of the host that CUDA accepts: indices, and single numbers."""
    schema = call.schema
    for i, (name, tensor) in enumerate(zip(call.names, call.tensors, strict=True)):
        if _is_device(marks[i]) or not schema.reads_arguments:
            continue
        if tensor.layout != torch.strided:
            raise unsupported("a sparse tensor on the device")
        if schema.name == "aten::_pack_padded_sequence":
            raise unsupported("pack_padded_sequence")
        if schema.has_indices and name == "self":
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        if schema.has_indices and name == "indices":
            call.tensors[i] = moved(tensor, to_device=True, operator="upload")
        elif tensor.dim() or name in schema.written:
            raise RuntimeError(_MIXED)
        else:  # a number is read at the call
            call.tensors[i] = _on_host(parse(aten.clone.default, ((tensor,), {})), [marks[i]])
        marks[i] = mark_of(call.tensors[i])


def _needs_data(call: Call, is_there: list[bool]) -> str:
    """The operator to name, if the call cannot return until the device has run it."""
    (args, kwargs), schema = call.arguments, call.schema
    if schema.has_indices:
        only_fills = "index_put" in schema.name and is_there[2:] == [False] and not any(args[3:])
        return "aten::nonzero" if uses_mask(args[1]) and not only_fills else ""
    if is_there[2:] == [True] and schema.name.startswith("aten::masked_fill"):
        return "aten::item"
    return schema.name if schema.depends_on_data and kwargs.get("output_size") is None else ""
