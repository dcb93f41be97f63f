"""Gives a profile's kernels their bytes and FLOP, if it was recorded with `record_shapes=True`."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from streamscope.profiles import amounts
from streamscope.profiles.amounts import Amount, Shape
from streamscope.profiles.events import DeviceEvent, HostEvent
from streamscope.profiles.streams import Stream

_MOST = 2**50  # bytes or FLOP of one operator
_DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "long int": ("int64", 8),
    "int": ("int32", 4),
    **dict.fromkeys(("bool", "signed char", "unsigned char"), ("int8", 1)),
    **dict.fromkeys(("c10::Float8_e4m3fn", "c10::Float8_e5m2"), ("float8", 1)),
}
# These are taken with all the operators inside them, as in a script.
_WHOLE = amounts.CONVOLUTION, amounts.ATTENTION, amounts.RECURRENT
_USES_TF32 = re.compile("tf32|tensorop|s1688")  # in the name of a kernel for float32

_Sizes = Annotated[tuple[Annotated[int, Meta(ge=0, lt=_MOST)], ...], Meta(max_length=32)]


class _Inputs(Struct):
    types: list[str] = field(name="Input type")
    sizes: list[list[Any]] = field(name="Input Dims")
    strides: list[list[Any]] = field(default_factory=list, name="Input Strides")
    values: list[str] = field(default_factory=list, name="Concrete Inputs")


def add_amounts(streams: list[Stream], operators: dict[HostEvent, list[HostEvent]]) -> None:
    """`operators` are those around each launch, from the outside in."""
    kernels: dict[HostEvent, list[DeviceEvent]] = defaultdict(list)
    unexplained = []
    for stream in streams:
        for op, launch in zip(stream.work, stream.launches, strict=True):
            if op.kind == "kernel" and launch and (around := operators.get(launch)):
                kernels[next(filter(_is_whole, around), around[-1])].append(op)
            elif op.kind == "kernel":
                unexplained.append(op)
    usual = "float"  # a list of tensors has no dtype, so it gets the latest
    for operator, own in kernels.items():
        # Another library's operator may use any part of its arguments. And a file may hold anything.
        with suppress(ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            if operator.name.startswith(("aten::", "triton_")):
                inputs = msgspec.json.decode(operator.args, type=_Inputs)
                usual = next(
                    (each for each in inputs.types[:1] if "float" in _DTYPES.get(each, " ")[0]), usual
                )
                _share(amounts.amount_of(operator.name, _arguments(inputs, usual)), operator, own)
    # A kernel in a graph, or from before the profile, probably does what it does elsewhere on that grid.
    known = {(op.name, op.grid): op.amount for own in kernels.values() for op in own if all(op.grid)}
    for op in unexplained:
        op.amount = known.get((op.name, op.grid))


def _is_whole(operator: HostEvent) -> bool:
    return any(each.fullmatch(operator.name.removeprefix("aten::")) for each in _WHOLE)


def _arguments(inputs: _Inputs, usual: str) -> list[Any]:
    def shape(type_: str, sizes: Any, strides: Any) -> Shape:
        return Shape(msgspec.convert(sizes, _Sizes), msgspec.convert(strides, _Sizes), *_DTYPES[type_])

    args: list[Any] = []
    for i, (type_, sizes) in enumerate(zip(inputs.types, inputs.sizes, strict=True)):
        strides = inputs.strides[i] if inputs.strides else []
        if type_ in _DTYPES:
            args.append(shape(type_, sizes, strides))
        elif type_ == "TensorList":
            args.append(
                [shape(usual, *each) for each in zip(sizes, strides or [[]] * len(sizes), strict=True)]
            )
        else:
            args.append(None)
            with suppress(IndexError, ValueError):  # it is written like 0., True or [2, 2]
                value = re.sub(r"\.(?!\d)", ".0", inputs.values[i][:200].lower())
                args[-1] = msgspec.json.decode(value, type=int | float | bool | list[int | bool])
    return args


def _share(amount: Amount, operator: HostEvent, kernels: list[DeviceEvent]) -> None:
    """Among one operator's kernels, in proportion to their times."""
    if not (0 < amount.bytes < _MOST and 0 <= amount.flops < _MOST):
        return
    # Unless a program says otherwise, cuDNN uses TF32 on any card that has it, and cuBLAS does not.
    may_round = _is_whole(operator) or any(_USES_TF32.search(op.name) for op in kernels)
    if amount.dtype == "float32" and amount.family == "product" and may_round:
        amount = amount._replace(dtype="tf32")
    times = [op.end - op.start + 1 for op in kernels]
    total, longest = sum(times), max(times)
    for op, time in zip(kernels, times, strict=True):
        op.amount = amount._replace(
            bytes=max(1, amount.bytes * time // total),
            flops=int(amount.flops * time // total),
            family=amount.family if time == longest else "small",
        )
