"""`dot` of int8: gets the operands into the form that integer_dot.h wants."""

from typing import NamedTuple

from streamscope.compiler.ir import Op, Type
from streamscope.compiler.scope import Scope
from streamscope.compiler.values import Value


class _Unpacked(NamedTuple):
    """Bytes that were made as `(words >> shifts) & mask`, of the shape [rows, bytes in a word, columns]."""

    words: Value
    shifts: Value
    mask: int


def dot_of_bytes(scope: Scope, op: Op) -> Value:
    (a, b, acc), (a_name, b_name, _), c = scope.operands(op), op.operands, scope.c
    (m, k), (_, n), unpacked = a.type.shape, b.type.shape, _as_unpacked(scope, b_name)
    quads, are_nibbles = (
        c.declare(b_name, Type("i32", (k // 4, n))),
        int(bool(unpacked and unpacked.mask <= 15)),
    )
    with c.block(f"UNROLLED for (int p = 0; p < {k // 4}; p++)"):
        c.spread_prefetches(b, "p", k // 4)
        with c.loops((n,)) as (j,):
            c.line(f"{quads.at(('p', j))} = as_multiplied({_quad(b, unpacked, j)}, {are_nibbles});")
    left = f"{a.rows.start}, {a.rows.stride}" if a.rows else f"*{c.as_tile(a_name, a).tile}, {k}"
    start = "NULL" if acc.constant == 0 else f"*{c.as_tile('acc', acc).tile}"
    result = scope.declare(op.results[0], acc.type)
    scratch, sizes = c.declare("scratch", Type("i32", (m + n, k // 2))), f"{result.used_rows or m}, {n}, {k}"
    extra = c.declare("extra", Type("i32", (m,)))
    operands = f"*{result.tile}, {left}, *{quads.tile}, {start}"
    c.line(f"integer_dot({sizes}, {operands}, {are_nibbles}, *{scratch.tile}, {extra.tile});")
    return result


def _quad(b: Value, unpacked: _Unpacked | None, j: str) -> str:
    """C for rows 4p to 4p + 3 of a column, in one lane."""
    joined = " | ".join(f"(uint32_t)(uint8_t){b.at((f'(4 * p + {i})', j))} << {8 * i}" for i in range(4))
    if not unpacked:
        return joined
    # If they lay 8 bits apart in their word, they need not be taken apart. The C compiler folds this test.
    per_word = unpacked.words.type.shape[1]
    places = [(f"(4 * p / {per_word})", f"(4 * p % {per_word} + {i})", j) for i in range(4)]
    first, *others = (f"({unpacked.shifts.at(each)} & 31)" for each in places)
    are_in_place = " && ".join(f"{shift} == {first} + {8 * i}" for i, shift in enumerate(others, 1))
    whole = f"({unpacked.words.at(places[0])} >> {first}) & {unpacked.mask * 0x01010101:#x}u"
    return f"{are_in_place} ? {whole} : {joined}"


def _as_unpacked(scope: Scope, name: str) -> _Unpacked | None:
    ops = []
    for wanted in ("tt.reshape", "arith.trunci", "arith.andi", "arith.shrsi"):
        if not (op := scope.definitions.get(name)) or op.name != wanted:
            return None
        ops.append(op)
        name = op.operands[0]
    (words, shifts), mask = scope.operands(ops[-1]), scope.operands(ops[-2])[1].constant
    shape, n_columns = words.type.shape, ops[0].types[-1].shape[-1]
    fits = words.type.element == "i32" and len(shape) == 3 and shape[1] % 4 == 0 and shape[2] == n_columns
    return (
        _Unpacked(words, shifts, mask)
        if fits and words.step(1) == 0 and mask in range(256) and mask
        else None
    )
