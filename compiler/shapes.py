"""Operations that make indices or rearrange them. None of them moves any data."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from streamscope.compiler.ir import Op, Type
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import Index, Value, largest_power_in, replace_at, scalar


def _view(source: Value, type_: Type, source_axes: Sequence[int | None]) -> Value:
    """Each axis of the result runs along one of the source's, or repeats it (None)."""

    def source_index(index: Index) -> Index:
        positions = dict(zip(source_axes, index, strict=True))
        return tuple(positions.get(axis, "0") for axis in range(len(source.type.shape)))

    def prefix(axis: int, index: Index) -> str | None:
        source_axis = source_axes[axis]
        return None if source_axis is None else source.true_prefix(source_axis, source_index(index))

    return Value(
        type_,
        lambda index: source.at(source_index(index)),
        steps=tuple(0 if axis is None else source.step(axis) for axis in source_axes),
        multiple=source.multiple,
        constant=source.constant,
        prefix=prefix,
        everywhere=source.all_true() if type_.element == "i1" else None,
        origin=source.origin,
        reads_elsewhere=source.reads | source.reads_elsewhere,
    )


def _splat(scope: Scope, op: Op) -> list[Value]:
    return [_view(scope.operands(op)[0], op.types[-1], [None] * len(op.types[-1].shape))]


def _broadcast(scope: Scope, op: Op) -> list[Value]:
    (source,) = scope.operands(op)
    axes = [None if size == 1 else axis for axis, size in enumerate(source.type.shape)]
    return [_view(source, op.types[-1], axes)]


def _expand_dims(scope: Scope, op: Op) -> list[Value]:
    (source,) = scope.operands(op)
    axes: list[int | None] = list(range(len(source.type.shape)))
    axes.insert(op.integer("axis"), None)
    return [_view(source, op.types[-1], axes)]


def _transpose(scope: Scope, op: Op) -> list[Value]:
    (source,) = scope.operands(op)
    order = [int(axis) for axis in re.findall(r"array<i32: ([\d, ]+)>", op.text)[0].split(",")]
    return [replace(_view(source, op.types[-1], order), transpose_of=source if order == [1, 0] else None)]


def _reshape(scope: Scope, op: Op) -> list[Value]:
    (source,), type_ = scope.operands(op), op.types[-1]

    # The last axes often stay as they are, and then their loops can still be vectorised.
    old, new = source.type.shape, type_.shape
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]

    def scaled(text: str, sign: str, number: int) -> str:
        return f"({text} {sign} {number})" if number > 1 else text

    def at(index: Index) -> str:
        terms = [scaled(index[a], "*", math.prod(new[a + 1 :])) for a, n in enumerate(new) if n > 1]
        flat = terms[0] if len(terms) == 1 else f"({' + '.join(terms) or 0})"
        quotients = [scaled(flat, "/", math.prod(old[a + 1 :])) for a in range(len(old))]
        wrapped = [f"({each} % {n})" for each, n in zip(quotients[1:], old[1:], strict=True)]
        return source.at((*quotients[:1], *wrapped, *index[len(new) :]))

    return [replace(_picked(type_, at, source), origin=source.origin, reshape_of=source)]


def _picked(type_: Type, at: Callable[[Index], str], *sources: Value) -> Value:
    """A value whose elements come from anywhere in the sources."""
    return Value(
        type_, at, reads_elsewhere=frozenset().union(*(s.reads | s.reads_elsewhere for s in sources))
    )


def _join(scope: Scope, op: Op) -> list[Value]:
    a, b = scope.operands(op)
    return [_picked(op.types[-1], lambda i: f"({i[-1]} ? {b.at(i[:-1])} : {a.at(i[:-1])})", a, b)]


def _split(scope: Scope, op: Op) -> list[Value]:
    (source,) = scope.operands(op)

    def half(which: str) -> Value:
        return _picked(op.types[-1], lambda index: source.at((*index, which)), source)

    return [half("0"), half("1")]


def _concatenate(scope: Scope, op: Op) -> list[Value]:
    a, b = scope.operands(op)
    n = a.type.shape[0]

    def at(index: Index) -> str:
        return f"({index[0]} < {n} ? {a.at(index)} : {b.at(replace_at(index, 0, f'({index[0]} - {n})'))})"

    return [_picked(op.types[-1], at, a, b)]


def _gather(scope: Scope, op: Op) -> list[Value]:
    (source, indices), axis = scope.operands(op), op.integer("axis")
    last = source.type.shape[axis] - 1  # a power of two less one, so `&` keeps a bad index inside the tile

    def at(index: Index) -> str:
        return source.at(replace_at(index, axis, f"({indices.at(index)} & {last})"))

    return [_picked(op.types[-1], at, source, indices)]


def _make_range(scope: Scope, op: Op) -> list[Value]:
    start = op.integer("start")
    value = Value(op.types[-1], lambda index: f"({start} + {index[0]})" if start else index[0], steps=(1,))
    return [replace(value, multiple=largest_power_in(start))]


def _grid_position(scope: Scope, op: Op) -> list[Value]:
    array = "program_id" if op.name == "tt.get_program_id" else "grid"
    axis = "xyz".index(op.text.split()[0])
    return [scalar(f"{array}[{axis}]", Type("i32"))]


RULES: dict[str, Rule] = {
    "tt.broadcast": _broadcast,
    "tt.cat": _concatenate,
    "tt.expand_dims": _expand_dims,
    "tt.gather": _gather,
    "tt.get_num_programs": _grid_position,
    "tt.get_program_id": _grid_position,
    "tt.join": _join,
    "tt.make_range": _make_range,
    "tt.reshape": _reshape,
    "tt.splat": _splat,
    "tt.split": _split,
    "tt.trans": _transpose,
    "tt.unsplat": _reshape,
}
