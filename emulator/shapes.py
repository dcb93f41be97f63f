"""What an operation reads and writes, from its schema; and the shapes of its results, without its data."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from streamscope.emulator.costs import Cost, cost_of
from streamscope.emulator.half_precision import widened
from streamscope.emulator.refusals import check_types

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MOST_PLANS = 20_000
_FEW_ELEMENTS = 1 << 14
# The `meta` device gives these the extra results that they have on a GPU, which differ from the CPU's.
_DIFFERENT_ON_META = re.compile(r"_norm|embedding_bag|log_sigmoid|mkldnn|_loss|linalg|fft|slow_conv|pool3d")
_CHECKED_BY_HOST = {
    "aten::_linalg_check_errors",
    "aten::_linalg_svd",
    "aten::_linalg_eigh",
    "aten::linalg_eig",
    "aten::segment_reduce",
    "torchvision::nms",
}
_DIVIDES = re.compile("div|remainder|fmod")  # under Wine, torch crashes at a division by zero
_NEEDS_ONLY_SHAPE = re.compile(r"aten::(\w+_like|new_\w+)")


class Schema(NamedTuple):
    name: str
    argument_names: list[str]
    written: set[str]
    numbers: set[str]  # whose values have no bearing on the shapes
    is_view: bool  # or otherwise needs no data, and so runs at once
    reads_arguments: bool
    has_generator: bool
    is_unseeded: bool  # it is random, and takes no generator
    allows_both_sides: bool
    has_indices: bool  # as `x[...]` has
    depends_on_data: bool  # its results, or their shapes
    out_variant: OpOverload | None


@cache
def schema_of(op: OpOverload, is_training: bool = False) -> Schema:
    schema, name = op._schema, op._schema.name
    arguments = {each.name: each for each in schema.arguments}
    written = {key for key, each in arguments.items() if each.alias_info and each.alias_info.is_write}
    if is_training and "batch_norm" in name and "backward" not in name:  # their schemas leave it out
        written |= {"running_mean", "running_var"} & set(arguments)
    gives_tensors = any("Tensor" in str(each.type) for each in schema.returns)
    is_question = (
        bool(schema.returns) and not gives_tensors and torch.Tag.data_dependent_output not in op.tags
    )
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "aten::_unsafe_view"
    return Schema(
        name,
        list(arguments),
        written,
        {
            key
            for key, each in arguments.items()
            if re.search("number|Scalar\\b|Tensor|float", str(each.type))
        },
        is_view or is_question,
        not _NEEDS_ONLY_SHAPE.fullmatch(name),
        "generator" in arguments,
        torch.Tag.nondeterministic_seeded in op.tags and "generator" not in arguments,
        name.startswith(("aten::_foreach_", "aten::_pack_padded_sequence")),
        "indices" in arguments and "index" in name,
        bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags})
        or name in _CHECKED_BY_HOST,
        _out_variant(op),
    )


def _out_variant(op: OpOverload) -> OpOverload | None:
    """The form that writes to a given tensor, which saves a copy."""
    # Others may resize the tensor on their way, which would move its memory.
    is_plain = torch.Tag.pointwise in op.tags or re.fullmatch(
        r"aten::((add|b|badd?b)?mm|cat)", op._schema.name
    )
    if not is_plain or len(op._schema.returns) != 1 or op._schema.is_mutable:
        return None
    wanted = [*((each.name, str(each.type)) for each in op._schema.arguments), ("out", "Tensor")]
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        if [(each.name, str(each.type)) for each in other._schema.arguments] == wanted:
            return other if torch._C._dispatch_has_kernel_for_dispatch_key(other.name(), "CPU") else None
    return None


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Given(NamedTuple):
    """A result that is one of the arguments."""

    position: int


class Plan(NamedTuple):
    results: Any  # as the operation returns them, with a Layout or a Given in place of each tensor
    resized: list[tuple[int, Layout]]  # arguments, as with an empty `out=`
    in_float32: Callable[..., Any] | None  # to call in its place: see half_precision.py
    cost: Cost


def mapped(value: Any, function: Callable[[Any], Any], leaf: Any = torch.Tensor) -> Any:
    if isinstance(value, leaf):
        return function(value)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return type(value)([mapped(each, function, leaf) for each in value])
    return value


def with_tensors(arguments: Arguments, tensors: Iterable[torch.Tensor]) -> Arguments:
    """The same arguments with these tensors, in order."""
    remaining = iter(tensors)

    def replaced(value: Any) -> Any:
        if isinstance(value, list):
            return [next(remaining) if isinstance(each, Tensor) else each for each in value]
        return next(remaining) if isinstance(value, Tensor) else value

    return tuple(map(replaced, arguments[0])), {key: replaced(value) for key, value in arguments[1].items()}


class OperatorCall(NamedTuple):
    """One of torch's operators, with its arguments."""

    op: OpOverload
    schema: Schema
    arguments: Arguments
    names: list[str]  # of the argument that each of the tensors is, or is in
    tensors: list[torch.Tensor]
    others: list[Any]  # the rest of the arguments, as far as the results' shapes can depend on them

    def outs(self) -> dict[str, torch.Tensor]:
        """What was given as `out=`."""
        return {
            name: each
            for name, each in self.arguments[1].items()
            if name in self.schema.written and isinstance(each, Tensor)
        }


def parse(op: OpOverload, arguments: Arguments) -> OperatorCall:
    schema = schema_of(op)
    if "training" in schema.argument_names:
        schema = schema_of(op, arguments[0][schema.argument_names.index("training")])
    call = OperatorCall(op, schema, arguments, [], [], [*arguments[1]])
    for name, value in (*zip(schema.argument_names, arguments[0], strict=False), *arguments[1].items()):
        for each in [*value, ...] if isinstance(value, list) else (value,):
            if isinstance(each, Tensor):
                call.names.append(name)
                call.tensors.append(each)
                call.others.append(Tensor)
            elif name in schema.numbers and call.tensors:
                call.others.append(type(each))
            elif name != "generator":
                call.others.append((type(each), each))
    return call


_plans: dict[tuple[Any, ...], Plan] = {}


def plan_for(call: OperatorCall, layouts: list[Any]) -> Plan:
    """Raises what the operation would raise for these shapes and types, as a launch on a GPU does."""
    key = id(call.op), torch.get_default_dtype(), *call.others, *layouts
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        check_types(call.schema.name, call.tensors)
        plan = _plans[key] = _find_plan(call.op, call.arguments, call.tensors)
    return plan


def _find_plan(op: OpOverload, arguments: Arguments, tensors: Sequence[torch.Tensor]) -> Plan:
    """The `meta` device has shapes and no data. But it is slow, and misses or rewords some errors, so where
    that matters the operation itself is tried on tensors of the same shapes."""
    is_small = bool(tensors) and sum(each.numel() for each in tensors) <= _FEW_ELEMENTS
    has_extras = len(op._schema.returns) > 1 and _DIFFERENT_ON_META.search(op._schema.name)
    mixes_floats = len({each.dtype for each in tensors if each.dim() and each.is_floating_point()}) > 1
    if "output_size" in arguments[1] or not (
        is_small or has_extras or (mixes_floats and torch.Tag.pointwise not in op.tags)
    ):
        try:
            return _try(op, arguments, tensors, "meta", 0)
        except Exception:
            pass
    try:
        return _try(op, arguments, tensors, "cpu", int(bool(_DIVIDES.search(op._schema.name))))
    except Exception as error:
        try:  # it may only have refused the zeros, as `multinomial` does
            return _try(op, arguments, tensors, "cpu", 1)
        except Exception as second:
            if str(second) == str(error):
                raise error from None
    return _try(op, arguments, tensors, "meta", 0)


def _try(
    op: OpOverload, arguments: Arguments, tensors: Sequence[torch.Tensor], device: str, value: int
) -> Plan:
    stand_ins = [
        torch.empty_strided(each.size(), each.stride(), dtype=each.dtype, device=device) for each in tensors
    ]
    if device == "cpu":
        for each in stand_ins:
            torch.empty(0, dtype=each.dtype).set_(each.untyped_storage()).fill_(value)
    args, kwargs = with_tensors(arguments, stand_ins)
    if "device" in schema_of(op).argument_names:
        kwargs["device"] = torch.device(device)
    if schema_of(op).has_generator:
        kwargs["generator"] = torch.Generator() if device == "cpu" else None

    def layout(result: torch.Tensor) -> Layout | Given:
        if result.layout != torch.strided:
            raise NotImplementedError("a sparse tensor on the device is not supported by `streamscope run`")
        position = next((i for i, each in enumerate(stand_ins) if each is result), None)
        return (
            Layout(tuple(result.shape), result.stride(), result.dtype)
            if position is None
            else Given(position)
        )

    in_float32 = widened(op, tensors)
    results = mapped(returned := (in_float32 or op)(*args, **kwargs), layout)
    changed = [(i, each) for i, each in enumerate(stand_ins) if each.shape != tensors[i].size()]
    resized = [(i, Layout(tuple(each.shape), each.stride(), each.dtype)) for i, each in changed]
    return Plan(results, resized, in_float32, cost_of(op, args, kwargs, returned))
