"""Each of torch's operations comes here. One on the device is queued; one that needs data waits."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _python_dispatch

from streamscope.emulator import memory, seeds
from streamscope.emulator.copies import call_name, copy, moved
from streamscope.emulator.functions import is_inside_device_call, script_asks_for_host
from streamscope.emulator.gpu import gpu, unsupported
from streamscope.emulator.indexing import uses_mask
from streamscope.emulator.launches import OperatorLaunch
from streamscope.emulator.memory import UNDECIDED, Allocation, DeviceMemory, mark_of
from streamscope.emulator.not_supported import cuda_source, several_processes
from streamscope.emulator.nvtx import ranges
from streamscope.emulator.shapes import (
    Arguments,
    Layout,
    OperatorCall,
    mapped,
    parse,
    with_tensors,
)
from streamscope.emulator.storages import empty_outs, into_outs, resized
from streamscope.tracing.own_time import own_time

aten = torch.ops.aten
_CPU = torch.device("cpu")
_NO_MEMORY, _READ_NUMBER = aten._efficientzerotensor.default, aten._local_scalar_dense.default
_ENTER_RANGE = torch.ops.profiler._record_function_enter_new.default
_LEAVE_RANGE = torch.ops.profiler._record_function_exit._RecordFunction
_DTYPES = {bool: torch.bool, int: torch.long, float: torch.double, complex: torch.cdouble}
_RESIZES = aten.resize_.default, aten.resize_as_.default
# CUDA takes these from the other side: the first by a copy, and the others, as single numbers, by a wait.
_UPLOADED = {("aten::bernoulli_", "p"), ("aten::bernoulli", "p")}
_READ_FOR_HOST = re.compile(r"aten::(fill|masked_fill|index_fill|_?index_put|_index_put_impl)_?")
_MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"


class Operations(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch.compile, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_own = own_time.set_running(False)
        try:
            with torch._C.DisableTorchFunction():
                return _dispatch(op, (args, kwargs or {}))
        finally:
            own_time.set_running(is_own)


mode = Operations()  # type: ignore[no-untyped-call]


def _dispatch(op: OpOverload, arguments: Arguments) -> Any:
    if op is _NO_MEMORY:
        op = aten.zeros.default
    elif op is _ENTER_RANGE:  # `record_function`, which is also around each `optimizer.step`
        ranges.range_push(arguments[0][0])
    elif op is _LEAVE_RANGE:
        ranges.range_pop()
    (args, kwargs), call = arguments, parse(op, arguments)
    if not call.tensors and args and str(op._schema.arguments[0].type) == "Tensor":
        # A mode gets the number in place of a tensor that torch made of one, as for TorchScript's constants.
        pairs = zip(args, op._schema.arguments, strict=False)
        return op(
            *(
                torch.scalar_tensor(a, dtype=_DTYPES[type(a)]) if str(b.type) == "Tensor" else a
                for a, b in pairs
            ),
            **kwargs,
        )
    schema, marks = call.schema, list(map(mark_of, call.tensors))
    has_device_input = any(map(_is_device, marks))
    device, pins = kwargs.get("device"), kwargs.get("pin_memory")
    asks_for_device = device is not None and memory.is_cuda(device)
    if pins and (asks_for_device or (has_device_input and device is None)):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if asks_for_device or pins:
        call = parse(op, (args, kwargs | {"device": _CPU, "pin_memory": False}))

    if (has_device_input or asks_for_device) and (other := _other_way(call, marks)):
        return _observed(other, arguments)
    if _is_composite(op):  # as under inference_mode
        return _observed(partial(op._op_dk, DispatchKey.CompositeImplicitAutograd), arguments)
    if schema.is_view:
        return _view(op, call.arguments, marks)
    # `zeros_like(x, device="cpu")`. torch's own code also says "cpu" when it means "where x is".
    leaves_device = device is not None and (
        device.type == "meta" or (not schema.reads_arguments and (pins or script_asks_for_host()))
    )
    if not (asks_for_device or has_device_input) or leaves_device:
        reads_nothing = device is not None and device.type == "meta"
        result = _on_host(call, [None] * len(marks) if reads_nothing else marks)
        return _pinned(result, has_values="empty" not in schema.name) if pins else result
    if gpu.thread.backward:
        gpu.thread.backward.follow_sum(call.tensors)
    return _on_device(call, marks)


def _is_device(mark: Any) -> bool:
    return type(mark) is DeviceMemory


def _observed(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Each operation that it calls comes here in its turn."""
    _python_dispatch._push_mode(mode)
    try:
        return function(*arguments[0], **arguments[1])
    finally:
        _python_dispatch._pop_mode()


@cache
def _has(op: OpOverload, key: DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), key
    )


@cache
def _is_composite(op: OpOverload) -> bool:
    return _has(op, DispatchKey.CompositeImplicitAutograd) and not _has(op, DispatchKey.CPU)


def _other_way(call: OperatorCall, marks: list[Any]) -> Callable[..., Any] | None:
    """An implementation in terms of other operations, if that is what should run on the device."""
    op, schema = call.op, call.schema
    if op is aten.native_dropout.default:  # it would draw from the host's generator
        return torch.ops.fused.dropout.default
    if not schema.name.startswith("aten::"):
        if op.namespace.endswith(("c10d", "c10d_functional")):
            raise several_processes(schema.name)
        return None if _is_composite(op) else _custom_body(op)
    # One that is random must end in operations that take a generator. The others allow tensors of both sides.
    if schema.is_unseeded or (
        schema.allows_both_sides
        and any(
            not _is_device(mark) and (tensor.dim() or name in schema.written)
            for name, tensor, mark in zip(call.names, call.tensors, marks, strict=True)
        )
    ):
        key = DispatchKey.CompositeExplicitAutograd
        return partial(op._op_dk, key) if _has(op, key) else None
    return None


def _custom_body(op: OpOverload) -> Callable[..., Any] | None:
    """The script's own operation may launch kernels. A library's, in C++, is queued in its CPU form."""
    if f"{op.name().replace('::', '/')}/CUDA" in torch.library._impls:  # it is Python
        return partial(op._op_dk, DispatchKey.CUDA)
    if _has(op, DispatchKey.CompositeExplicitAutograd):
        return partial(op._op_dk, DispatchKey.CompositeExplicitAutograd)
    if _has(op, DispatchKey.CUDA) and not _has(op, DispatchKey.CPU):
        raise cuda_source(f"{op.name()}, which is CUDA C++,")
    return None


def _pinned(plain: torch.Tensor, *, has_values: bool) -> torch.Tensor:
    result = memory.empty_pinned(plain.shape, plain.stride(), plain.dtype)
    return result.copy_(plain) if has_values else result


def _view(op: OpOverload, arguments: Arguments, marks: list[Any]) -> Any:
    args, kwargs = arguments
    if op in _RESIZES and isinstance(marks[0], Allocation):
        shape = args[1].shape if isinstance(args[1], torch.Tensor) else args[1]
        layout = kwargs.get("memory_format")
        if layout is None and list(shape) == list(args[0].shape):
            return args[0]
        wanted = op(torch.empty(0, device="meta"), *args[1:], **kwargs)
        return resized(args[0], Layout(tuple(wanted.shape), wanted.stride(), args[0].dtype))
    return op(*args, **kwargs)


def _on_host(call: OperatorCall, marks: list[Any]) -> Any:
    (args, kwargs), schema = call.arguments, call.schema
    seeds.check(kwargs.get("generator"), is_for_device=False)
    accesses = [
        mark.access(tensor, "writes" if name in schema.written else "reads")
        for name, tensor, mark in zip(call.names, call.tensors, marks, strict=True)
        if isinstance(mark, Allocation) and schema.reads_arguments
    ]
    if accesses:
        gpu.used_by_host(call_name(schema.name), accesses)
    if (
        accesses
        and (outs := call.outs())
        and all(memory.is_pinned(each) and not each.numel() for each in outs.values())
    ):
        return into_outs(outs, call.op(*args, **kwargs | empty_outs(outs)))
    own_time.set_running(True)  # a GPU's host would do this work too
    result = call.op(*args, **kwargs)
    own_time.set_running(False)
    if all(mark is UNDECIDED for mark in marks) and (marks or is_inside_device_call()):
        gpu.thread.has_undecided = True
        mapped(result, _leave_undecided)
    return result


def _leave_undecided(tensor: torch.Tensor) -> None:
    if tensor.layout == torch.strided:
        memory.set_mark(tensor, UNDECIDED)


def _on_device(call: OperatorCall, marks: list[Any]) -> Any:
    (args, kwargs), op = call.arguments, call.op
    for i, tensor in enumerate(call.tensors):
        if marks[i] is UNDECIDED:  # two of them may share a storage
            marks[i] = memory.adopt(tensor) if mark_of(tensor) is UNDECIDED else mark_of(tensor)
    is_there = list(map(_is_device, marks))
    if op is _READ_NUMBER:
        if gpu.thread.call:
            gpu.thread.call.read_as_numbers.add(id(args[0]))
        return moved(args[0], to_device=False, operator="aten::item").item()
    if not all(is_there):
        if op is aten.copy_.default and any(each.is_meta for each in call.tensors):
            return op(*args, **kwargs)  # nothing, or torch's error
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
        only_value_is_there = is_there.count(True) == 1 and is_there[-1] and "value" in call.names[-1]
        if only_value_is_there and not call.tensors[-1].dim() and _READ_FOR_HOST.fullmatch(call.schema.name):
            value = moved(call.tensors[-1], to_device=False, operator="aten::item")
            return _dispatch(op, with_tensors(call.arguments, [*call.tensors[:-1], value]))
        _take_from_host(call, marks)
    launch = OperatorLaunch(call, marks)
    if operator := _needs_data(call, is_there):
        return launch.run_and_wait(operator)
    gpu.launch(call.schema.name, launch.prepare)
    return launch.result


def _take_from_host(call: OperatorCall, marks: list[Any]) -> None:
    """Replaces the tensors of the host that CUDA accepts: indices, and single numbers."""
    schema = call.schema
    for i, (name, tensor) in enumerate(zip(call.names, call.tensors, strict=True)):
        if _is_device(marks[i]):
            continue
        if not schema.reads_arguments:  # so that the queue does not hold it
            call.tensors[i], marks[i] = (
                torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"),
                None,
            )
            continue
        if tensor.layout != torch.strided:
            raise unsupported("a sparse tensor on the device")
        if schema.has_indices and name == "self":
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        is_index = (schema.has_indices and name == "indices") or (
            name in ("index", "mask") and call_name("") == "Tensor.__setitem__"  # newer torch makes it a fill
        )
        if is_index or ((schema.name, name) in _UPLOADED and tensor.dim()):
            call.tensors[i] = moved(tensor, to_device=True, operator="upload")
        elif name == "values" and schema.has_indices and not tensor.dim() and not _only_fills(call.arguments):
            call.tensors[i] = moved(tensor, to_device=True, operator="set a number at indices")
        elif tensor.dim() or name in schema.written or tensor.is_meta:
            raise RuntimeError(_MIXED)
        else:  # a number is read at the call
            call.tensors[i] = _on_host(parse(aten.clone.default, ((tensor,), {})), [marks[i]])
        marks[i] = mark_of(call.tensors[i])


def _only_fills(arguments: Arguments) -> bool:
    """torch turns `x[mask] = number` into `masked_fill_`."""
    _, indices, _, *accumulates = arguments[0]
    given = [each for each in indices if each is not None]
    return len(given) == 1 and uses_mask(given) and not any(accumulates[:1])


def _needs_data(call: OperatorCall, is_there: list[bool]) -> str:
    """The operator to name, if the call cannot return until the device has run it."""
    (args, kwargs), schema = call.arguments, call.schema
    if schema.has_indices:
        only_fills = "index_put" in schema.name and not is_there[-1] and _only_fills(call.arguments)
        return "aten::nonzero" if uses_mask(args[1]) and not only_fills else ""
    if is_there[2:] == [True] and schema.name.startswith("aten::masked_fill"):
        return "aten::item"
    return schema.name if schema.depends_on_data and kwargs.get("output_size") is None else ""
