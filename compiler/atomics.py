"""Atomic operations: the one way for programs, which run on several threads, to share an element."""

from collections.abc import Callable
from contextlib import nullcontext

from streamscope.compiler.checks import check_access
from streamscope.compiler.ir import Op, Type
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import NARROW_FLOATS, Index, Value, c_type

_UPDATES = {
    "add": "{old} + {x}",
    "fadd": "{old} + {x}",
    "and": "{old} & {x}",
    "or": "{old} | {x}",
    "xor": "{old} ^ {x}",
    "max": "{old} > {x} ? {old} : {x}",
    "min": "{old} < {x} ? {old} : {x}",
    "umax": "(u{T}){old} > (u{T}){x} ? {old} : {x}",
    "umin": "(u{T}){old} < (u{T}){x} ? {old} : {x}",
    "exch": "{x}",
}


def _update(scope: Scope, op: Op, mask: Value | None, new_value: Callable[[str, Index], str]) -> list[Value]:
    """Replace each element by a function of itself, and give the old ones."""
    pointer = scope.operands(op)[0]
    element = pointer.type.element[1:]
    old = scope.c.declare("old", Type(element, pointer.type.shape))
    with scope.c.loops(pointer.type.shape) as index:
        scope.c.line(f"{old.at(index)} = 0;")
        with scope.c.block(f"if ({mask.at(index)})") if mask else nullcontext():
            check_access(scope, op, pointer, pointer.at(index))
            if element in NARROW_FLOATS:  # memory holds the bits, so those are what is exchanged
                bits = scope.c.name("bits")
                new = new_value(f"{element}_from_bits({bits})", index)
                new_bits = f"{element}_to_bits(round_to_{element}({new}))"
                scope.c.line(f"{element} {bits} = 0;")
                scope.c.line(f"UPDATE_ATOMICALLY({pointer.at(index)}, {bits}, {new_bits});")
                scope.c.line(f"{old.at(index)} = {element}_from_bits({bits});")
            else:
                new = new_value(old.at(index), index)
                scope.c.line(f"UPDATE_ATOMICALLY({pointer.at(index)}, {old.at(index)}, {new});")
    return [old]


def _read_modify_write(scope: Scope, op: Op) -> list[Value]:
    _, x, *mask = scope.operands(op)
    template, type_ = _UPDATES[op.text.split(",")[0].strip()], c_type(x.type.element)
    return _update(
        scope, op, mask[0] if mask else None, lambda old, i: template.format(old=old, x=x.at(i), T=type_)
    )


def _compare_and_swap(scope: Scope, op: Op) -> list[Value]:
    _, expected, x = scope.operands(op)
    bits = f"{x.type.element}_to_bits" if x.type.is_float else ""  # to a GPU, 0.0 is not -0.0 here
    return _update(
        scope, op, None, lambda old, i: f"{bits}({old}) == {bits}({expected.at(i)}) ? {x.at(i)} : {old}"
    )


RULES: dict[str, Rule] = {"tt.atomic_cas": _compare_and_swap, "tt.atomic_rmw": _read_modify_write}
