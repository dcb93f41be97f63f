"""Loads and stores.

Few CPUs have masked vector loads of every width. But most masks only cut off the end of a row, and all
but the last tile of a tensor cut off nothing. Those rows get plain loops; any other tests each element.
"""

from collections.abc import Callable
from contextlib import nullcontext

from streamscope.runtime.cpu.compiler.ir import Op, Type
from streamscope.runtime.cpu.compiler.scope import Rule, Scope
from streamscope.runtime.cpu.compiler.values import HALF_FLOATS, Index, Value, c_string, c_type, element_bytes

# Given an index and the memory that it points at, the C statement that makes the access.
Access = Callable[[Index, str], str]


def _load(scope: Scope, op: Op) -> list[Value]:
    pointer, mask, other = [*scope.operands(op), None, None][:3]
    assert pointer
    element = pointer.type.element[1:]
    result = scope.c.declare(op.results[0], Type(element, pointer.type.shape))

    def read(index: Index, memory: str) -> str:
        if "isVolatile = true" in op.text:
            memory = f"*(volatile {c_type(pointer.type.element)})&{memory}"
        return (
            f"{result.at(index)} = {f'{element}_from_bits({memory})' if element in HALF_FLOATS else memory};"
        )

    def fill(index: Index) -> str:
        return f"{result.at(index)} = {other.at(index) if other else 0};"

    _each_element(scope, op, pointer, mask, read, fill)
    return [result]


def _store(scope: Scope, op: Op) -> list[Value]:
    pointer, value, *mask = scope.operands(op)
    element = value.type.element

    def write(index: Index, memory: str) -> str:
        text = value.at(index)
        return f"{memory} = {f'{element}_to_bits({text})' if element in HALF_FLOATS else text};"

    _each_element(scope, op, pointer, mask[0] if mask else None, write, None)
    return []


def _each_element(
    scope: Scope,
    op: Op,
    pointer: Value,
    mask: Value | None,
    access: Access,
    masked_off: Callable[[Index], str] | None,
) -> None:
    c, shape = scope.c, pointer.type.shape
    last_axis = len(shape) - 1
    is_contiguous = bool(shape) and pointer.step(last_axis) == 1

    with c.loops(shape[:-1]) as outer:
        row = c.name("row") if is_contiguous else ""
        if is_contiguous:
            c.line(f"{c_type(pointer.type.element)}{row} = {pointer.at((*outer, '0'))};")
            if op.name == "tt.load" and len(shape) > 1 and scope.loop_depth:
                c.line(f"prefetch_ahead({row}, {shape[-1] * element_bytes(pointer.type.element[1:])});")

        prefix = mask.true_prefix(last_axis, (*outer, "0")) if mask and shape else None
        is_one_run = is_contiguous and bool(prefix or not mask)  # which one check can cover

        def write_access(index: Index) -> None:
            memory = f"{row}[{index[-1]}]" if is_contiguous else f"*{pointer.at(index)}"
            if not is_one_run:
                check_access(scope, op, pointer, f"&{memory}")
            c.line(access(index, memory))

        if prefix:
            count, i = c.name("count"), f"i{last_axis}"
            c.line(f"int {count} = {prefix};")
            if is_one_run:
                check_access(scope, op, pointer, row, f"shorter({count}, {shape[-1]})")
            with c.block(f"if (LIKELY({count} >= {shape[-1]}))"), c.loops(shape[-1:], last_axis) as inner:
                write_access(outer + inner)
            with c.block("else"):
                if masked_off:
                    with c.loops(shape[-1:], last_axis) as inner:
                        c.line(masked_off(outer + inner))
                with c.block(f"for (int {i} = 0; {i} < {count}; {i}++)"):
                    write_access((*outer, i))
            return

        if is_one_run:
            check_access(scope, op, pointer, row, str(shape[-1]))
        with c.loops(shape[-1:], last_axis) as inner:
            with c.block(f"if ({mask.at(outer + inner)})") if mask else nullcontext():
                write_access(outer + inner)
            if mask and masked_off:
                c.line(f"else {masked_off(outer + inner)}")


def check_access(scope: Scope, op: Op, pointer: Value, address: str, count: str = "1") -> None:
    """In a checked build, end the program with a message if this run of elements leaves its tensor."""
    if not scope.checked:
        return
    # A pointer that went through an `if` or a `where` may be in any argument.
    known, n_parameters = pointer.origin, len(scope.parameters)
    first, n_tensors = (0, n_parameters) if known is None else (known, 1)
    name = "every argument" if known is None else scope.parameters[known]
    access = {"tt.load": "a load", "tt.store": "a store"}.get(op.name, "an atomic operation")
    watched = "NULL" if op.name == "tt.load" else f"args[{n_parameters}].pointer"  # after the kernel's own
    texts = f"{c_string(f'{op.location}: {access}')}, {c_string(name)}"
    scope.c.line(f"CHECK({texts}, args + {first}, {n_tensors}, {watched}, {address}, {count});")


RULES: dict[str, Rule] = {"tt.load": _load, "tt.store": _store}
