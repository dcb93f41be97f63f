"""Loads, stores and atomic operations.

Few CPUs have masked vector loads of every width. But most masks only cut off the end of a row, and all
but the last tile of a tensor cut off nothing. Those rows get plain loops; any other tests each element.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from streamscope.compiler.checks import check_access
from streamscope.compiler.ir import Op, Type
from streamscope.compiler.look_ahead import distance_to_next
from streamscope.compiler.scope import Loop, Rule, Scope
from streamscope.compiler.values import (
    NARROW_FLOATS,
    WIDEST_VECTOR,
    Index,
    Rows,
    Value,
    c_type,
    element_bytes,
)

# Given an index and the memory that it points at, the C statement that makes the access.
Access = Callable[[Index, str], str]

_LARGEST_PREFETCH = 1024  # in elements; a larger block is for `dot`, which prefetches as it goes


def _load(scope: Scope, op: Op) -> list[Value]:
    pointer, mask, other = [*scope.operands(op), None, None][:3]
    assert pointer
    shape, is_volatile = pointer.type.shape, "isVolatile = true" in op.text
    element = pointer.type.element[1:]
    # A checked build must notice a stray load, even of a row that is not used.
    is_cut = len(shape) > 1 and not scope.checked and not is_volatile
    used_rows = scope.used_rows(op.results[0], Type(element, shape)) if is_cut else None
    if scope.loop and len(shape) in (1, 2) and pointer.step(len(shape) - 1) == 1:
        is_small = len(shape) == 2 and pointer.type.size <= _LARGEST_PREFETCH
        prefetches = frozenset([scope.c.prefetch(*_ahead_of(pointer, scope.loop))] if is_small else [])
        is_regular = len(shape) == 1 or shape[0] == 1 or pointer.step(0) is not None
        if scope.loop.only_reads and is_regular and not is_volatile and (not mask or mask.all_true()):
            return [replace(_load_in_place(scope, op, pointer, mask, other, used_rows), reads=prefetches)]

    result = scope.c.declare(op.results[0], Type(element, shape), used_rows)

    def read(index: Index, memory: str) -> str:
        if is_volatile:
            memory = f"*(volatile {c_type(pointer.type.element)})&{memory}"
        return f"{result.at(index)} = {_converted(element, 'from', memory)};"

    def fill(index: Index) -> str:
        return f"{result.at(index)} = {other.at(index) if other else 0};"

    _each_element(scope, op, pointer, mask, read, fill, used_rows)
    return [result]


def _load_in_place(
    scope: Scope, op: Op, pointer: Value, mask: Value | None, other: Value | None, used_rows: str | None
) -> Value:
    """Where nothing can overwrite them, elements are read only when they are used, straight into registers.

    If the mask cuts something off, the uses are pointed at a padded copy.
    """
    c, shape, element = scope.c, pointer.type.shape, pointer.type.element[1:]
    start, stride, stored = c.name(op.results[0]), c.name("stride"), c_type(pointer.type.element)
    c.line(f"{stored}{start} = {pointer.at(('0',) * len(shape))};")
    c.line(f"long {stride} = {pointer.step(0) or 0};")

    def memory(index: Index) -> str:
        return f"{start}[{f'{index[0]} * {stride} + ' if len(shape) == 2 else ''}{index[-1]}]"

    if mask:
        padded = c.name("padded")
        c.line(f"{stored.removesuffix('*')}{padded}[{pointer.type.size}] ALIGNED;")
        c.stack_bytes += pointer.type.size * element_bytes(element)

        def copy(index: Index, source: str) -> str:
            return f"{memory(index)} = {source};"

        def fill(index: Index) -> str:
            return copy(index, _converted(element, "to", other.at(index)) if other else "0")

        conditions = str(mask.all_true()).split(" && ")
        if used_rows:  # it does not matter that the mask cuts off the other rows
            of_rows = scope.values[scope.row_masks[op.results[0]]].all_true() or ""
            count = of_rows.rpartition(" >= ")[0]
            if count and of_rows in conditions and count in (mask.true_prefix(0, ("0", "0")) or ""):
                conditions.remove(of_rows)
        with c.block(f"if (!LIKELY({' && '.join(conditions) or 1}))"):
            c.line(f"{start} = {padded}, {stride} = {shape[-1]};")
            _each_element(scope, op, pointer, mask, copy, fill, used_rows)
    if scope.checked:
        with c.block("else" if mask else ""), c.loops(shape[:-1]) as row:
            check_access(scope, op, pointer, f"&{memory((*row, '0'))}", str(shape[-1]))
    # A block of whole rows is followed by the rows below it, and any other by its neighbour.
    row_step = pointer.step(0) or 0
    ahead, below = shape[0] * row_step, "NULL"
    if len(shape) == 2 and row_step > shape[-1] and scope.loop:
        ahead, below = shape[-1], _ahead_of(pointer, scope.loop)[0]
    return Value(
        Type(element, shape),
        lambda index: _converted(element, "from", memory(index)),
        rows=Rows(start, stride, element, distance_to_next(scope, op, pointer) or str(ahead), below),
    )


def widened(scope: Scope, name: str, value: Value) -> Value:
    """As a tile, if it is whole vectors of 16-bit floats that still lie in their tensor."""
    rows, (n_rows, n_columns) = value.rows, (1, 1, *value.type.shape)[-2:]
    if not rows or rows.element not in ("f16", "bf16") or n_columns < WIDEST_VECTOR:
        return value
    tile = scope.declare(name, value.type)
    source = f"(Matrix){{{rows.start}, {rows.stride}, {rows.element.upper()}}}"
    count = tile.used_rows if tile.used_rows and n_rows > 1 else n_rows
    scope.c.line(f"widen({count}, {n_columns}, (float *){tile.tile}, {source});")
    return tile


def _ahead_of(pointer: Value, loop: Loop) -> tuple[str, int]:
    """What to prefetch as this block is loaded: C for the address, and how many bytes."""
    (n_rows, n_columns), first = pointer.type.shape, pointer.at(("0", "0"))
    size = element_bytes(pointer.type.element[1:])
    if pointer.step(0) == 2 * n_columns:  # half of each row, and the other half is likely to be wanted too
        n_columns *= 2
    stride = f"({pointer.at(('1', '0'))} - {first}) * {size}" if n_rows > 1 else "0"
    # What is read far more slowly than the rest, as scales are beside weights, is wanted only a short way on.
    blocks = [
        op.types[0].size for op in loop.op.walk() if op.name == "tt.load" and len(op.types[0].shape) == 2
    ]
    is_slow = n_rows == 1 and any(4 * n_columns <= block <= _LARGEST_PREFETCH for block in blocks)
    sizes = f"{n_rows}, {n_columns * size}, {stride}, {loop.step}, {512 if is_slow else 4096}"
    return f"ahead_of({first}, {sizes})", n_rows * n_columns * size


def _converted(element: str, direction: str, text: str) -> str:
    """A 16-bit float is bits in memory, and a float everywhere else."""
    return f"{element}_{direction}_bits({text})" if element in NARROW_FLOATS else text


def _store(scope: Scope, op: Op) -> list[Value]:
    pointer, value, *mask = scope.operands(op)
    element = value.type.element

    def write(index: Index, memory: str) -> str:
        return f"{memory} = {_converted(element, 'to', value.at(index))};"

    _each_element(scope, op, pointer, mask[0] if mask else None, write, None)
    return []


def _each_element(
    scope: Scope,
    op: Op,
    pointer: Value,
    mask: Value | None,
    access: Access,
    masked_off: Callable[[Index], str] | None,
    used_rows: str | None = None,
) -> None:
    c, shape = scope.c, pointer.type.shape
    last_axis = len(shape) - 1
    is_contiguous = bool(shape) and pointer.step(last_axis) == 1

    with c.loops(shape[:-1], rows=used_rows) as outer:
        row = c.name("row") if is_contiguous else ""
        if is_contiguous:
            c.line(f"{c_type(pointer.type.element)}{row} = {pointer.at((*outer, '0'))};")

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


# Atomic operations: the one way for programs, which run on several threads, to share an element.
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
    _, x, *masks = scope.operands(op)
    template, type_ = _UPDATES[op.text.split(",")[0].strip()], c_type(x.type.element)
    mask = masks[0] if masks else None
    return _update(scope, op, mask, lambda old, i: template.format(old=old, x=x.at(i), T=type_))


def _compare_and_swap(scope: Scope, op: Op) -> list[Value]:
    _, expected, x = scope.operands(op)
    bits = f"{x.type.element}_to_bits" if x.type.is_float else ""  # to a GPU, 0.0 is not -0.0 here
    return _update(
        scope, op, None, lambda old, i: f"{bits}({old}) == {bits}({expected.at(i)}) ? {x.at(i)} : {old}"
    )


RULES: dict[str, Rule] = {
    "tt.load": _load,
    "tt.store": _store,
    "tt.atomic_cas": _compare_and_swap,
    "tt.atomic_rmw": _read_modify_write,
}
