"""Operations that combine elements along an axis: reductions and scans."""

from collections.abc import Sequence

from streamscope.runtime.cpu.compiler.ir import Op, Type
from streamscope.runtime.cpu.compiler.scope import Rule, Scope
from streamscope.runtime.cpu.compiler.values import Index, Value, replace_at, scalar

_LONGEST_RUNNING_TOTAL, _A_VECTOR = 32, 16  # a long one would lose precision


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
    if 2 < shape[axis] <= _LONGEST_RUNNING_TOTAL and axis < len(shape) - 1 and shape[-1] >= _A_VECTOR:
        return _running_total(scope, op, axis)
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


def _running_total(scope: Scope, op: Op, axis: int) -> list[Value]:
    """Down a few rows. The totals of a whole row are vectors, which can stay in registers."""
    values = scope.operands(op)
    shape = values[0].type.shape
    rest = shape[:axis] + shape[axis + 1 :]
    totals = [
        scope.declare(name, Type(each.type.element, rest))
        for name, each in zip(op.results, values, strict=True)
    ]
    with scope.c.loops(shape[:axis], rows=totals[0].used_rows if axis else None) as outer:
        with scope.c.loops(shape[axis + 1 :], axis + 1) as inner:
            for total, value in zip(totals, values, strict=True):
                scope.c.line(f"{total.at(outer + inner)} = {value.at((*outer, '0', *inner))};")
        row = f"i{axis}"
        with (
            scope.c.block(f"UNROLLED for (int {row} = 1; {row} < {shape[axis]}; {row}++)"),
            scope.c.loops(shape[axis + 1 :], axis + 1) as inner,
        ):
            elements = [(total, outer + inner) for total in totals]
            elements += [(value, (*outer, row, *inner)) for value in values]
            _combine(scope, op, totals, outer + inner, elements)
    return totals


def _scan(scope: Scope, op: Op) -> list[Value]:
    axis = op.integer("axis")
    totals = [
        scope.c.evaluate(name, value) for name, value in zip(op.results, scope.operands(op), strict=True)
    ]
    shape = totals[0].type.shape
    with scope.c.loops((*shape[:axis], shape[axis] - 1, *shape[axis + 1 :])) as index:
        if shape[axis] > 1:
            i, last = index[axis], shape[axis] - 1
            before, here = (
                (f"{last} - {i}", f"{last - 1} - {i}") if "reverse = true" in op.text else (i, f"{i} + 1")
            )
            pair = replace_at(index, axis, before), replace_at(index, axis, here)
            _combine(scope, op, totals, pair[1], [(total, at) for at in pair for total in totals])
    # What was known about the operands' steps does not hold for their running totals.
    return [Value(total.type, total.at, tile=total.tile, reads=total.reads) for total in totals]


RULES: dict[str, Rule] = {"tt.reduce": _reduce, "tt.scan": _scan}
