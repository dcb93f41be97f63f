"""`dot`: chooses a micro-kernel of dot.h, and gets the operands into the form that it wants."""

from typing import NamedTuple

from streamscope.compiler.integer_products import dot_of_bytes
from streamscope.compiler.ir import Op, Type
from streamscope.compiler.memory import widened
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import WIDEST_VECTOR, Value

# With no more rows than this, b is used too few times to be worth widening or transposing first.
_FEW_ROWS = 8
_FEW_RESULTS = 16  # each of so many can have a vector register of its own


class _Product(NamedTuple):
    """result[m, n] = start + a[m, k] @ b[k, n]. The names are those in the IR."""

    m: int
    n: int
    k: int
    a_name: str
    a: Value
    b_name: str
    b: Value
    result: Value
    start: str  # C for the accumulator's tile, or NULL for zeros


def _dot(scope: Scope, op: Op) -> list[Value]:
    a, _, acc = scope.operands(op)
    if scope.checked:
        flops = 2 * acc.type.size * a.type.shape[-1]
        scope.c.line(f"count_flops((Footprint *)args[{len(scope.parameters) + 3}].pointer, {flops});")
    if a.type.element == "i8" and len(acc.type.shape) == 2 and acc.type.shape[1] >= WIDEST_VECTOR:
        return [dot_of_bytes(scope, op)]
    if acc.type.element not in ("f32", "f16"):
        return [_dot_by_loops(scope, op)]
    result = _dot_of_matrices(scope, op) if len(acc.type.shape) == 2 else _dot_of_batches(scope, op)
    if acc.type.element == "f16":  # the micro-kernels add in fp32
        scope.c.assign(result, Value(acc.type, lambda index: f"round_to_f16({result.at(index)})"))
    return [result]


def _dot_of_matrices(scope: Scope, op: Op) -> Value:
    (a, b, acc), (a_name, b_name, _) = scope.operands(op), op.operands
    (m, k), (_, n) = a.type.shape, b.type.shape
    if b.transpose_of and m * n <= _FEW_RESULTS and k >= WIDEST_VECTOR and _is_only_added_up(scope, op):
        return _dot_in_lanes(scope, op, b.transpose_of)
    # What is computed is computed here. What still lies in its tensor is read by the micro-kernel's helpers.
    a = a if a.rows else _float_tile(scope, a_name, a)
    if m > _FEW_ROWS and not (b.transpose_of and b.transpose_of.rows):
        b = _float_tile(scope, b_name, b.reshape_of or b)
    result = acc if _is_running_total(scope, op) else scope.declare(op.results[0], acc.type)
    if not acc.tile and acc.at(("i", "j")) != "0.0f":
        scope.c.assign(result, acc)
        acc = result
    product = _Product(m, n, k, a_name, a, b_name, b, result, f"*{acc.tile}" if acc.tile else "NULL")

    if a.type.element == "bf16" and m > _FEW_ROWS and n >= WIDEST_VECTOR and k >= 2 * WIDEST_VECTOR:
        with scope.c.block("if (MULTIPLIES_PAIRS)"):  # only the C compiler knows the processor
            _dot_of_pairs(scope, product)
        with scope.c.block("else"):
            _dot_of_floats(scope, product)
    else:
        _dot_of_floats(scope, product)
    return result


def _dot_in_lanes(scope: Scope, op: Op, b: Value) -> Value:
    """b is not transposed. Each result is a vector of partial sums, which are added up after the loop."""
    (a, _, acc), (a_name, b_name, _), c = scope.operands(op), op.operands, scope.c
    (m, k), n, sums = a.type.shape, b.type.shape[0], c.name("sums")
    assert scope.loop
    c.lines[scope.loop.before] += f"Vector {sums}[{_FEW_RESULTS}] = {{0}}; "
    scope.loop.after.append(f"add_up_lanes({m * n}, *{acc.tile}, {sums});")
    left, right = _matrix(scope, a_name, a, k), _matrix(scope, b_name, b, k)
    c.line(f"multiply_rows({m}, {acc.used_rows or m}, {n}, {k}, {sums}, {left}, {right});")
    return acc


def _dot_of_floats(scope: Scope, product: _Product) -> None:
    m, n, k, a_name, a, b_name, b, result, start = product
    a, rows = _float_tile(scope, a_name, a), result.used_rows or str(m)
    if m > _FEW_ROWS:
        call, matrix = f"dot({rows}", _matrix(scope, b_name, _float_tile(scope, b_name, b), n)
    elif b.transpose_of:
        call, matrix = f"dot_of_rows({m}, {rows}", _matrix(scope, b_name, b.transpose_of, k)
    else:
        call, matrix = f"dot({rows}", _matrix(scope, b_name, b, n)
    scope.c.line(f"{call}, {n}, {k}, *{result.tile}, *{a.tile}, {matrix}, {start});")


def _dot_of_pairs(scope: Scope, product: _Product) -> None:
    """Two bf16 that are neighbours along k share a lane, so there are half as many steps."""
    (m, n, k, a_name, a, b_name, b, result, start), c = product, scope.c
    left, right = c.declare(a_name, Type("f32", (m, k // 2))), c.declare(b_name, Type("f32", (k // 2, n)))
    rows = result.used_rows or str(m)
    c.line(f"pair_up_columns({rows}, {k}, *{left.tile}, {_matrix(scope, a_name, a, k)});")
    if (source := b.transpose_of) and source.rows:
        matrix = _matrix(scope, b_name, source, k)
        c.line(f"transpose({n}, {k}, *{right.tile}, {matrix}, {source.rows.below}, 1);")
    else:
        c.line(f"pair_up_rows({k}, {n}, *{right.tile}, {_matrix(scope, b_name, b, n)});")
    pairs = f"(Matrix){{{right.tile}, {n}, PAIRS}}"
    c.line(f"dot({rows}, {n}, {k // 2}, *{result.tile}, *{left.tile}, {pairs}, {start});")


def _dot_of_batches(scope: Scope, op: Op) -> Value:
    a, b, result = _as_tiles(scope, op)
    (*batch, m, k), n = a.type.shape, b.type.shape[-1]
    with scope.c.loops(tuple(batch)) as index:
        out, left, right = (f"&{tile.at((*index, '0', '0'))}" for tile in (result, a, b))
        scope.c.line(f"dot({m}, {n}, {k}, {out}, {left}, (Matrix){{{right}, {n}, F32}}, {out});")
    return result


def _dot_by_loops(scope: Scope, op: Op) -> Value:
    """For what has no micro-kernel, such as fp64. The innermost loop is along rows, so it vectorises."""
    a, b, result = _as_tiles(scope, op)
    with scope.c.loops((*a.type.shape, b.type.shape[-1]), rows=result.used_rows) as (*batch, i, p, j):
        scope.c.line(f"{result.at((*batch, i, j))} += {a.at((*batch, i, p))} * {b.at((*batch, p, j))};")
    return result


def _as_tiles(scope: Scope, op: Op) -> tuple[Value, Value, Value]:
    """The two factors, and a copy of the accumulator to add to."""
    (a, b, acc), (a_name, b_name, _) = scope.operands(op), op.operands
    result = scope.declare(op.results[0], acc.type)
    scope.c.assign(result, acc)
    return scope.c.as_tile(a_name, a), scope.c.as_tile(b_name, b), result


def _is_running_total(scope: Scope, dot: Op) -> bool:
    """Whether this is `acc = dot(a, b, acc)` and the loop's only use of acc, so that it can be in place."""
    if scope.loop is None or scope.loop.op.name != "scf.for":
        return False
    loop, acc = scope.loop.op, dot.operands[2]
    carried, (body,) = loop.operands[4::2], loop.regions[0]
    return _n_uses(loop, acc) == 1 and (acc, dot.results[0]) in zip(
        carried, body.ops[-1].operands, strict=True
    )


def _is_only_added_up(scope: Scope, dot: Op) -> bool:
    """Whether nothing looks at this running total until the loop is over."""
    is_total = dot.types[-1].element == "f32" and _is_running_total(scope, dot)
    return is_total and scope.loop is not None and _n_uses(scope.loop.op, dot.results[0]) == 1


def _n_uses(loop: Op, name: str) -> int:
    return sum(op.operands.count(name) for op in loop.walk() if op is not loop)


def _matrix(scope: Scope, name: str, value: Value, n_columns: int) -> str:
    if (rows := value.rows) and rows.element != "f8E5M2":  # the micro-kernels widen only 16 bits
        return f"(Matrix){{{rows.start}, {rows.stride}, {rows.element.upper()}, {rows.ahead}}}"
    return f"(Matrix){{{scope.c.as_tile(name, value).tile}, {n_columns}, F32}}"


def _float_tile(scope: Scope, name: str, value: Value) -> Value:
    if value.transpose_of is None:
        return scope.c.as_tile(name, widened(scope, name, value))
    source = _matrix(scope, name, value.transpose_of, value.type.shape[0])
    result = scope.c.declare(name, value.type)
    columns, rows = value.type.shape
    below = value.transpose_of.rows.below if value.transpose_of.rows else "NULL"
    scope.c.line(f"transpose({rows}, {columns}, *{result.tile}, {source}, {below}, 0);")
    return result


RULES: dict[str, Rule] = {"tt.dot": _dot}
