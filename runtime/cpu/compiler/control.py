"""Control flow: `for`, `while`, `if`, and the jumps that an early `return` turns into."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from streamscope.runtime.cpu.compiler.ir import Op
from streamscope.runtime.cpu.compiler.scope import Rule, Scope
from streamscope.runtime.cpu.compiler.values import Value, c_type, variable


def _assign_together(scope: Scope, targets: Sequence[Value], values: Sequence[Value]) -> None:
    """`a, b = b, a`: a value that reads any target, other than its own element, is saved first."""
    overwritten = {target.tile for target in targets}

    def safe(target: Value, value: Value) -> Value:
        is_endangered = overwritten & (value.reads_elsewhere | (value.reads - {target.tile}))
        return scope.c.evaluate("next", value) if is_endangered else value

    for target, value in [(t, safe(t, v)) for t, v in zip(targets, values, strict=True)]:
        scope.c.assign(target, value)


def enter(scope: Scope, names: Sequence[str], variables: Sequence[Value]) -> None:
    """Name the variables that carry values into a block. Scalars are copied, so they never change."""
    scope.bind(
        names, [v if v.type.shape else scope.c.evaluate(n, v) for n, v in zip(names, variables, strict=True)]
    )


def _carry(scope: Scope, names_and_starts: Sequence[str]) -> tuple[Sequence[str], list[Value]]:
    """Variables for a loop's `%name = %start` pairs."""
    names, starts = names_and_starts[::2], [scope.values[name] for name in names_and_starts[1::2]]
    variables = [scope.c.declare(name, start.type) for name, start in zip(names, starts, strict=True)]
    _assign_together(scope, variables, starts)
    return names, variables


@contextmanager
def _loop(scope: Scope, opening: str) -> Iterator[None]:
    scope.loop_depth += 1
    with scope.c.block(opening):
        yield
    scope.loop_depth -= 1


def _for(scope: Scope, op: Op) -> list[Value]:
    start, end, step = (scope.values[name] for name in op.operands[1:4])
    names, carried = _carry(scope, op.operands[4:])
    i, counter_type = scope.c.name(op.operands[0]), c_type(start.type.element)
    with _loop(scope, f"for ({counter_type} {i} = {start.scalar}; {i} < {end.scalar}; {i} += {step.scalar})"):
        scope.values[op.operands[0]] = variable(i, start.type)
        enter(scope, names, carried)
        _assign_together(scope, carried, scope.lower_block(op.regions[0][0]))
    return carried


def _while(scope: Scope, op: Op) -> list[Value]:
    (test,), (body,) = op.regions
    names, carried = _carry(scope, op.operands)
    passed_on = [scope.c.declare(name, type_) for name, type_ in body.arguments]
    with _loop(scope, "for (;;)"):
        enter(scope, names, carried)
        condition, *values = scope.lower_block(test)
        _assign_together(scope, passed_on, values)
        scope.c.line(f"if (!{condition.scalar}) break;")
        enter(scope, [name for name, _ in body.arguments], passed_on)
        _assign_together(scope, carried, scope.lower_block(body))
    return passed_on


def _if(scope: Scope, op: Op) -> list[Value]:
    (condition,) = scope.operands(op)
    results = [scope.c.declare(name, type_) for name, type_ in zip(op.results, op.types, strict=True)]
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
    scope.c.line("return NULL;")
    return []


RULES: dict[str, Rule] = {
    "cf.br": _branch,
    "cf.cond_br": _branch,
    "scf.for": _for,
    "scf.if": _if,
    "scf.while": _while,
    "tt.return": _return,
}
