"""Control flow: `for`, `while`, `if`, calls, and the jumps that an early `return` turns into."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from streamscope.compiler.checks import check_counter, check_time
from streamscope.compiler.ir import Block, Op, Type
from streamscope.compiler.scope import Loop, Rule, Scope
from streamscope.compiler.values import Value, c_string, c_type, scalar, variable

_LONGEST_WHILE_S = 3
_MAY_WRITE = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.call")


def _assign_together(scope: Scope, targets: Sequence[Value], values: Sequence[Value]) -> None:
    """`a, b = b, a`: a value that reads any target, other than its own element, is saved first."""
    overwritten = {target.tile for target in targets}

    def safe(target: Value, value: Value) -> Value:
        is_endangered = overwritten & (value.reads_elsewhere | (value.reads - {target.tile}))
        return scope.c.evaluate("next", value) if is_endangered else value

    for target, value in [(t, safe(t, v)) for t, v in zip(targets, values, strict=True)]:
        if value.tile != target.tile:
            scope.c.assign(target, value)


def enter(scope: Scope, names: Sequence[str], variables: Sequence[Value]) -> None:
    """Name the variables that carry values into a block. Scalars are copied, so they never change."""
    scope.bind(
        names, [v if v.type.shape else scope.c.evaluate(n, v) for n, v in zip(names, variables, strict=True)]
    )


def _carry(scope: Scope, names: Sequence[str], starts: Sequence[Value]) -> list[Value]:
    """Variables for a loop's `%name = %start` pairs."""
    variables = [scope.declare(name, start.type) for name, start in zip(names, starts, strict=True)]
    _assign_together(scope, variables, starts)
    return variables


@contextmanager
def _loop(scope: Scope, op: Op, opening: str, step: str) -> Iterator[None]:
    outer, only_reads = scope.loop, not any(each.name in _MAY_WRITE for each in op.walk())
    scope.loop = loop = Loop(step, only_reads, op, before=scope.c.free_line(), after=[])
    with scope.c.block(opening):
        check_time(scope, op)
        yield
    for line in loop.after:
        scope.c.line(line)
    scope.loop = outer


def _advance(scope: Scope, body: Block, names: Sequence[str], position: int) -> str | None:
    """For a loop that does `pointers += step`, with one step for the whole block: the step's name."""
    definitions = {result: op for op in body.ops for result in op.results}
    last = definitions.get(body.ops[-1].operands[position])
    if last is None or last.name != "tt.addptr" or last.operands[0] != names[position]:
        return None
    step, shape = last.operands[1], last.types[0].shape
    if step in definitions:
        return step if not shape or definitions[step].name == "tt.splat" else None
    known = None if step in names else scope.values.get(step)
    return step if not shape or (known and known.steps == (0,) * len(shape)) else None


def _moved(pointers: Value, distance: Value) -> Value:
    return replace(
        pointers, at=lambda i: f"({pointers.at(i)} + {distance.scalar})", tile=None, transpose_of=None
    )


def _for(scope: Scope, op: Op) -> list[Value]:
    """Of pointers that advance together, only the distance is carried, so their rows stay contiguous."""
    (body,), names = op.regions[0], op.operands[4::2]
    start, end, step = (scope.values[name] for name in op.operands[1:4])
    firsts = [scope.values[name] for name in op.operands[5::2]]
    advances = [_advance(scope, body, names, position) for position in range(len(names))]
    zero = scalar("0", Type("i64"))
    carried = _carry(
        scope, names, [zero if by else first for by, first in zip(advances, firsts, strict=True)]
    )

    def seen(variables: Sequence[Value]) -> list[Value]:
        return [
            _moved(first, v) if by else v for by, first, v in zip(advances, firsts, variables, strict=True)
        ]

    def further(distance: Value, by: Value) -> Value:
        return scalar(f"{distance.scalar} + {by.at(('0',) * len(by.type.shape))}", distance.type)

    i, counter_type = scope.c.name(op.operands[0]), c_type(start.type.element)
    opening = f"for ({counter_type} {i} = {start.scalar}; {i} < {end.scalar}; {i} += {step.scalar})"
    with _loop(scope, op, opening, f"divide({i} - {start.scalar}, {step.scalar})"):
        scope.values[op.operands[0]] = variable(i, start.type)
        check_counter(scope, op, variable(i, start.type), step)
        enter(scope, names, carried)
        scope.bind(names, seen([scope.values[name] for name in names]))
        yielded = zip(advances, carried, scope.lower_block(body), strict=True)
        _assign_together(scope, carried, [further(v, scope.values[by]) if by else y for by, v, y in yielded])
    return seen(carried)


def _while(scope: Scope, op: Op) -> list[Value]:
    (test,), (body,) = op.regions
    names = op.operands[::2]
    carried = _carry(scope, names, [scope.values[name] for name in op.operands[1::2]])
    passed_on = [scope.c.declare(name, type_) for name, type_ in body.arguments]
    if scope.checked:  # nothing can interrupt a program, so an endless loop would hang the process
        deadline = scope.c.evaluate("deadline", scalar(f"time(NULL) + {_LONGEST_WHILE_S}", Type("i64")))
    with _loop(scope, op, "for (;;)", "0"):
        if scope.checked:
            message = f"{op.location}: a while loop that is still running after {_LONGEST_WHILE_S} s"
            scope.c.line(f"if (time(NULL) > {deadline.scalar}) return {c_string(message)};")
        enter(scope, names, carried)
        condition, *values = scope.lower_block(test)
        _assign_together(scope, passed_on, values)
        scope.c.line(f"if (!{condition.scalar}) break;")
        enter(scope, [name for name, _ in body.arguments], passed_on)
        _assign_together(scope, carried, scope.lower_block(body))
    return passed_on


def _if(scope: Scope, op: Op) -> list[Value]:
    (condition,) = scope.operands(op)
    results = [scope.declare(name, type_) for name, type_ in zip(op.results, op.types, strict=True)]
    for opening, (block,) in zip([f"if ({condition.scalar})", "else"], op.regions, strict=False):
        with scope.c.block(opening):
            _assign_together(scope, results, scope.lower_block(block))
    return results


def _branch(scope: Scope, op: Op) -> list[Value]:
    openings = [f"if ({scope.operands(op)[0].scalar})", "else"] if op.name == "cf.cond_br" else [""]
    jumps = re.findall(r"\^(\w+)(?:\(([^:]*) :)?", op.text)
    for opening, (label, arguments) in zip(openings, jumps, strict=True):
        with scope.c.block(opening):
            values = [scope.values[name] for name in arguments.split(", ") if name]
            _assign_together(scope, scope.block_arguments[label], values)
            scope.c.line(f"goto {label};")
    return []


def _return(scope: Scope, op: Op) -> list[Value]:
    if scope.results is None:
        scope.c.line("return NULL;")
    else:
        _assign_together(scope, scope.results, scope.operands(op))
        scope.c.line("goto returned;")
    return []


def lower_function(scope: Scope, function: Op) -> None:
    """Write a function's blocks, once its arguments are bound."""
    entry, *others = function.regions[0]
    scope.block_arguments = {b.label: [scope.c.declare(*each) for each in b.arguments] for b in others}
    scope.lower_block(entry)
    for block in others:
        scope.c.line(f"{block.label}:;")
        enter(scope, [name for name, _ in block.arguments], scope.block_arguments[block.label])
        scope.lower_block(block)


def _call(scope: Scope, op: Op) -> list[Value]:
    """Triton inlines a helper itself, unless it returns early and is called in a loop or an `if`."""
    function, arguments = scope.functions[op.symbol], scope.operands(op)
    results = [scope.c.declare(*each) for each in zip(op.results, op.types[len(arguments) :], strict=True)]
    entry, *others = function.regions[0]
    callers = scope.values, scope.definitions, scope.block_arguments, scope.results
    scope.values, scope.definitions, scope.results = {}, {}, results
    scope.bind([name for name, _ in entry.arguments], arguments)
    with scope.c.block():
        scope.c.line(f"__label__ {', '.join(['returned', *(block.label for block in others)])};")
        lower_function(scope, function)
        scope.c.line("returned:;")
    scope.values, scope.definitions, scope.block_arguments, scope.results = callers
    return results


RULES: dict[str, Rule] = {
    "cf.br": _branch,
    "cf.cond_br": _branch,
    "scf.for": _for,
    "scf.if": _if,
    "scf.while": _while,
    "tt.call": _call,
    "tt.return": _return,
}
