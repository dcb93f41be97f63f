"""Each of torch's operations comes here. One on the device is queued; one that needs data to return, waits."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _python_dispatch

from streamscope.runtime.torch_cuda import backward, memory, seeds
from streamscope.runtime.torch_cuda.copies import call_name, copy, moved
from streamscope.runtime.torch_cuda.gpu import gpu, unsupported
from streamscope.runtime.torch_cuda.indexing import narrowed_by_indices, uses_mask
from streamscope.runtime.torch_cuda.memory import UNDECIDED, Allocation, for_worker, mark_of, on_device
from streamscope.runtime.torch_cuda.queues import Work
from streamscope.runtime.torch_cuda.shapes import (
    Arguments,
    Given,
    Layout,
    Schema,
    mapped,
    plan_for,
    schema_of,
    tensors_in,
    with_tensors,
)
from streamscope.tracing.profiles.kernel_names import family_of
from streamscope.tracing.records import OpInfo

aten = torch.ops.aten
_CPU = torch.device("cpu")
_ONLY_ALLOCATE = {
    f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
}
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
    if op is aten._efficientzerotensor.default:  # which would have no memory
        op = aten.zeros.default
    (args, kwargs), schema = arguments, schema_of(op)
    named = list(tensors_in(schema, arguments))
    marks = [mark_of(tensor) for _, tensor in named]
    has_device_input = any(mark and mark is not UNDECIDED and mark.is_on_device for mark in marks)
    device, pins = kwargs.get("device"), kwargs.get("pin_memory")
    asks_for_device = device is not None and memory.is_cuda(device)
    if pins and (asks_for_device or (has_device_input and not _script_asks_for_host())):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if asks_for_device or pins:
        arguments = args, kwargs | {"device": _CPU, "pin_memory": False}

    if key := _decomposition(op, is_on_device=has_device_input or asks_for_device):
        _python_dispatch._push_mode(mode)
        try:
            return op._op_dk(key, *args, **kwargs)
        finally:
            _python_dispatch._pop_mode()
    if schema.is_view:
        return _view(op, arguments, marks)
    # `zeros_like(x, device="cpu")`. torch's own code also says "cpu" when it means "where x is".
    leaves_device = device is not None and (
        device.type == "meta" or (not schema.reads_arguments and _script_asks_for_host())
    )
    if not (asks_for_device or has_device_input) or leaves_device:
        result = _on_host(op, arguments, named, marks)
        return memory.pinned(result) if pins else result
    backward.follow_forward_stream()
    return _on_device(op, arguments, named, marks)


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
        return _resized(args[0], marks[0], Layout(tuple(wanted.shape), wanted.stride(), wanted.dtype))
    return op(*args, **kwargs)


def _resized(tensor: torch.Tensor, allocation: Allocation, layout: Layout) -> torch.Tensor:
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    if torch.Size(layout.shape).numel() <= room:
        return tensor.as_strided_(layout.shape, layout.strides)
    larger = (on_device if allocation.is_on_device else memory.pinned)(memory.allocate(*layout))
    if room:
        _dispatch(
            aten.copy_.default, ((larger.as_strided((room,), (1,)), tensor.as_strided((room,), (1,))), {})
        )
    return tensor.set_(larger)


def _on_host(
    op: OpOverload, arguments: Arguments, named: list[tuple[str, torch.Tensor]], marks: list[Any]
) -> Any:
    (args, kwargs), schema = arguments, schema_of(op)
    seeds.check(kwargs.get("generator"), is_for_device=False)
    pinned = [(*pair, mark) for pair, mark in zip(named, marks, strict=True) if isinstance(mark, Allocation)]
    if pinned and schema.reads_arguments:
        accesses = [
            mark.access(tensor, "writes" if name in schema.written else "reads")
            for name, tensor, mark in pinned
        ]
        gpu.used_by_host(call_name(schema.name), accesses)
    result = op(*args, **kwargs)
    if all(mark is UNDECIDED for mark in marks) and (marks or is_inside_device_call()):
        gpu.thread.has_undecided = True
        mapped(result, lambda tensor: tensor.layout == torch.strided and memory.set_mark(tensor, UNDECIDED))
    return result


def _on_device(
    op: OpOverload, arguments: Arguments, named: list[tuple[str, torch.Tensor]], marks: list[Any]
) -> Any:
    (args, kwargs), schema = arguments, schema_of(op)
    tensors = [tensor for _, tensor in named]
    if (
        any(tensor.layout != torch.strided for tensor in tensors)
        or schema.name == "aten::_pack_padded_sequence"
    ):
        raise unsupported(f"{schema.name} with these tensors")
    for i, tensor in enumerate(tensors):
        if mark_of(tensor) is UNDECIDED:
            memory.adopt(tensor)
        marks[i] = mark_of(tensor)
    is_there = [mark is not None and mark.is_on_device for mark in marks]
    if op is aten.copy_.default and not all(is_there):
        is_value = call_name("") == "Tensor.__setitem__" and not args[1].dim()
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        copy(args[0], args[1], non_blocking=non_blocking, operator="upload" if is_value else "aten::copy_")
        return args[0]
    if op is aten._to_copy.default and not is_there[0]:
        return moved(
            args[0], to_device=True, dtype=kwargs.get("dtype"), non_blocking=kwargs.get("non_blocking", False)
        )
    if op is aten._local_scalar_dense.default:
        return moved(args[0], to_device=False, operator="aten::item").item()

    for i, (name, tensor) in enumerate(named):
        if is_there[i] or not schema.reads_arguments:
            continue
        if name == "self" and "indices" in schema.argument_names and "index" in schema.name:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        if name == "indices" and "index" in schema.name:
            tensors[i] = moved(tensor, to_device=True, operator="upload")
        elif tensor.dim() or name in schema.written:
            raise RuntimeError(_MIXED)
        else:  # a number on the host is read at the call
            tensors[i] = _on_host(aten.clone.default, ((tensor,), {}), [("self", tensor)], [marks[i]])
        marks[i] = mark_of(tensors[i])
    launch = _Launch(op, arguments, [name for name, _ in named], tensors, marks)
    if operator := _needs_data(op, schema, arguments, is_there):
        return launch.run_and_wait(operator)
    gpu.launch(schema.name, launch.prepare)
    return launch.result


def _needs_data(op: OpOverload, schema: Schema, arguments: Arguments, is_there: list[bool]) -> str:
    """The operator to name, if the call cannot return until the device has run it."""
    args, kwargs = arguments
    if "indices" in schema.argument_names and "index" in schema.name:
        fills = (
            schema.name.startswith("aten::index_put")
            and not is_there[-1]
            and len(is_there) == 3
            and not any(args[3:])
        )
        return "aten::nonzero" if uses_mask(args[1]) and not fills else ""
    if schema.name.startswith("aten::masked_fill") and len(is_there) == 3 and is_there[2]:
        return "aten::item"
    if kwargs.get("output_size") is not None:
        return ""
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
    return schema.name if is_dynamic or schema.name == "aten::_linalg_check_errors" else ""


@cache
def _info(name: str) -> OpInfo:
    short = name.removeprefix("aten::")
    return OpInfo(
        "kernel", short, kernel=short, family="product" if short.endswith("mm") else family_of(short)
    )


class _Launch:
    """An operation whose tensors are all on the device, but for numbers."""

    def __init__(
        self,
        op: OpOverload,
        arguments: Arguments,
        names: list[str],
        tensors: list[torch.Tensor],
        marks: list[Any],
    ) -> None:
        self.op, self.schema, self.arguments = op, schema_of(op), arguments
        self.names, self.tensors, self.marks = names, tensors, marks
        self.result: Any = None

    def prepare(self) -> list[Work]:
        plan = plan_for(self.op, self.arguments, self.tensors)
        for i, layout in plan.resized:
            self.marks[i] = mark_of(_resized(self.tensors[i], self.marks[i], layout))
        outputs: list[torch.Tensor | None] = []
        accesses = []

        def result(layout: Layout | Given) -> torch.Tensor:
            if isinstance(layout, Given):
                outputs.append(None)
                return self.tensors[layout.position]
            outputs.append(plain := memory.allocate(*layout))
            tensor = on_device(plain)
            accesses.append(mark_of(tensor).access(tensor, "writes"))
            return tensor

        self.result = mapped(plan.results, result, (Layout, Given))
        if self.schema.name in _ONLY_ALLOCATE:
            return []
        if self.schema.out_variant and outputs[0] is not None:
            return [self._work(partial(self.schema.out_variant, out=outputs[0]), accesses)]
        return [self._work(partial(_run_into, outputs, self.op), accesses)]

    def run_and_wait(self, operator: str) -> Any:
        """Its results cannot be allocated beforehand, so the worker's own are taken over."""
        queue, op, outcome = gpu.current, self.op, []

        def run(*args: Any, **kwargs: Any) -> None:
            try:
                outcome.append(op(*args, **kwargs))
            except Exception as error:  # the host is still in the call, so the call raises it
                outcome.append(error)

        gpu.allow_wait(queue)
        gpu.launch(self.schema.name, lambda: [self._work(run, [])])
        gpu.wait(call_name(self.schema.name), [queue.mark()], operator=operator)
        if isinstance(result := outcome.pop(), Exception):
            raise result
        if self.schema.written:  # it was the worker's view of the argument that was returned, or resized
            written = next(
                tensor
                for name, tensor in zip(self.names, self.tensors, strict=True)
                if name in self.schema.written
            )
            return written if written.shape == result.shape else written.set_(on_device(result))
        return mapped(result, lambda tensor: on_device(tensor.clone()))

    def _work(self, function: Callable[..., object], accesses: list[Any]) -> Work:
        schema, views = self.schema, list(map(for_worker, self.tensors, self.marks))
        args, kwargs = with_tensors(self.arguments, views)
        n_outputs = len(accesses)
        for name, tensor, mark in zip(self.names, self.tensors, self.marks, strict=True):
            if mark and schema.reads_arguments:
                accesses.append(mark.access(tensor, "writes" if name in schema.written else "reads"))
        work = Work(_info(schema.name), accesses)
        if schema.has_generator:
            drawn = seeds.Seeds(kwargs.pop("generator", None))
            function, work.before_launch = partial(_with_generator, drawn, function), drawn.draw
        work.function = partial(function, *args, **kwargs)
        narrowed_by_indices(work, n_outputs, schema.name, args)
        return work


def _with_generator(
    drawn: seeds.Seeds, function: Callable[..., object], /, *args: Any, **kwargs: Any
) -> None:
    function(*args, **kwargs, generator=drawn.next_generator())


def _run_into(outputs: Sequence[torch.Tensor | None], op: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    results: list[torch.Tensor] = []
    mapped(op(*args, **kwargs), results.append)
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            if output.shape != result.shape:
                raise unsupported(f"{op._schema.name} on these shapes")
            output.copy_(result)
