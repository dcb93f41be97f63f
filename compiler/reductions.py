"""Operations that combine elements along an axis: reductions and scans."""

import math
from collections.abc import Sequence

from streamscope.compiler.ir import Op, Type
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import WIDEST_VECTOR, Index, Value, replace_at, scalar

_LONGEST_RUNNING_TOTAL = 32  # a long one would lose precision
_WIDEST_RUNNING_TOTAL = 128  # a wide one would not fit the registers
_ROWS_UNROLLED = 8


def _combine(
    scope: Scope, op: Op, targets: Sequence[Value], index: Index, elements: Sequence[tuple[Value, Index]]
) -> None:
    """Write the operation's own combining function, for one element of the targets."""
    (block,) = op.regions[0]
    for (name, type_), (source, at) in zip(block.arguments, elements, strict=True):
        scope.values[name] = scope.c.evaluate(name, scalar(source.at(at), type_))
    for target, result in zip(targets, scope.lower_block(block), strict=True):
        scope.c.line(f"{target.at(index)} = {result.scalar};")


def _reduce(scope: Scope, op: Op) -> list[Value]:
    """Fold the axis in half until one element is left. Unlike a running total, that vectorises."""
    axis, values = op.integer("axis"), scope.operands(op)
    shape = values[0].type.shape
    used_rows = scope.used_rows(op.results[0], values[0].type) if axis else None
    is_down_rows = axis == len(shape) - 2 and WIDEST_VECTOR <= shape[-1] <= _WIDEST_RUNNING_TOTAL
    if is_down_rows and 2 < shape[axis] <= _LONGEST_RUNNING_TOTAL and _is_fp32_sum(op):
        return [_running_total(scope, op, axis)]
    while (half := shape[axis] // 2) >= 1:
        shape = (*shape[:axis], half, *shape[axis + 1 :])
        halves = [scope.c.declare("half", Type(value.type.element, shape)) for value in values]
        with scope.c.loops(shape, rows=used_rows) as index:
            partner = replace_at(index, axis, f"({index[axis]} + {half})")
            _combine(scope, op, halves, index, [(value, at) for at in (index, partner) for value in values])
        values = halves

    def without_axis(value: Value) -> Value:
        return Value(
            Type(value.type.element, shape[:axis] + shape[axis + 1 :]),
            lambda index: value.at((*index[:axis], "0", *index[axis:])),
            reads_elsewhere=value.reads | value.reads_elsewhere,
        )

    return [without_axis(value) for value in values]


def _is_fp32_sum(op: Op) -> bool:
    (block,) = op.regions[0]
    first, arguments = block.ops[0], {name for name, _ in block.arguments}
    is_addition = len(block.ops) == 2 and first.name == "arith.addf" and set(first.operands) == arguments
    return is_addition and first.types[-1].element == "f32" and block.ops[1].operands == first.results


def _running_total(scope: Scope, op: Op, axis: int) -> Value:
    """Down a few rows. Written with vectors, or gcc would keep the totals in memory."""
    (value,), c = scope.operands(op), scope.c
    *leading, n_rows, width = value.type.shape
    result = scope.declare(op.results[0], Type("f32", (*leading, width)))
    totals, lanes, n_unrolled = c.name("totals"), c.name("lanes"), min(n_rows, _ROWS_UNROLLED)
    each_vector = f"UNROLLED for (int v = 0; v < {width} / LANES; v++)"
    with c.loops(tuple(leading), rows=result.used_rows if axis else None) as outer, c.block():
        c.line(f"Vector {totals}[{width} / LANES];")
        c.line(f"{each_vector} {totals}[v] = -(Vector){{0}};")  # -0 changes no number, not even another -0
        with (
            c.block(f"ROLLED for (unsigned part = 0; part < {n_rows // n_unrolled}; part++)"),
            c.block(f"UNROLLED for (unsigned r = 0; r < {n_unrolled}; r++)"),
        ):
            c.line(f"int row = part * {n_unrolled} + r;")
            c.line("LOAD_AGAIN;")
            if math.prod(leading) == 1:
                c.spread_prefetches(value, "row", n_rows)
            with c.block(each_vector):
                c.line(f"float {lanes}[LANES];")
                element = value.at((*outer, "row", "(v * LANES + lane)"))
                c.line(f"for (int lane = 0; lane < LANES; lane++) {lanes}[lane] = {element};")
                c.line(f"{totals}[v] += *(Vector *){lanes};")
        c.line(f"{each_vector} ((Vector *)&{result.at((*outer, '0'))})[v] = {totals}[v];")
    return result


def _scan(scope: Scope, op: Op) -> list[Value]:
    axis = op.integer("axis")
    totals = [
        scope.c.evaluate(name, value) for name, value in zip(op.results, scope.operands(op), strict=True)
    ]
    shape = totals[0].type.shape
    with scope.c.loops((*shape[:axis], shape[axis] - 1, *shape[axis + 1 :])) as index:
        if shape[axis] > 1:
            i, last = index[axis], shape[axis] - 1
            is_reversed = "reverse = true" in op.text
            before, here = (f"{last} - {i}", f"{last - 1} - {i}") if is_reversed else (i, f"{i} + 1")
            pair = replace_at(index, axis, before), replace_at(index, axis, here)
            _combine(scope, op, totals, pair[1], [(total, at) for at in pair for total in totals])
    # What was known about the operands' steps does not hold for their running totals.
    return [Value(total.type, total.at, tile=total.tile, reads=total.reads) for total in totals]


RULES: dict[str, Rule] = {"tt.reduce": _reduce, "tt.scan": _scan}
