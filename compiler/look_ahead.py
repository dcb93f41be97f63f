"""Where a load will point in a loop's next step, if that is looked up in a table.

A processor fetches memory early only if the addresses go on in order. Those of a paged cache jump. So the
operations that lead to the address are written a second time, with the loop's counter one step further on.
"""

from streamscope.compiler.ir import Block, Op
from streamscope.compiler.scope import Scope
from streamscope.compiler.values import Value, scalar


def distance_to_next(scope: Scope, load: Op, pointer: Value) -> str | None:
    """A C variable for how many elements further on that is. It is 0 in the last step."""
    if scope.checked or not scope.loop or (loop := scope.loop.op).name != "scf.for":
        return None
    steps = _leading_to(load, loop)
    lookups = [op for op in steps if op.name == "tt.load"]
    if not lookups or any(op.types[0].shape for op in lookups):
        return None
    c, first = scope.c, ("0",) * len(pointer.type.shape)
    counter, _, end, step = (scope.values[name] for name in loop.operands[:4])
    distance, present = c.name("distance"), (scope.values, scope.definitions)
    c.line(f"long {distance} = 0;")
    with c.block(f"if ((int64_t){counter.scalar} + {step.scalar} < {end.scalar})"):  # so its lookups are safe
        scope.values, scope.definitions = dict(scope.values), {}
        scope.bind(loop.operands[:1], [scalar(f"({counter.scalar} + {step.scalar})", counter.type)])
        scope.lower_block(Block(ops=steps))
        c.line(f"{distance} = {scope.values[load.operands[0]].at(first)} - {pointer.at(first)};")
    scope.values, scope.definitions = present
    return distance


def _leading_to(load: Op, loop: Op) -> list[Op]:
    """The loop's operations that give a load's address. Empty unless the counter alone decides it."""
    needed, steps = {load.operands[0]}, []
    for op in reversed(loop.regions[0][0].ops):
        if needed.intersection(op.results):
            needed.update(op.operands)
            steps.append(op)
    is_simple = needed.isdisjoint(loop.operands[4::2]) and not any(op.regions for op in steps)
    is_in_every_step = any(op is load for op in loop.regions[0][0].ops)
    return steps[::-1] if is_simple and is_in_every_step else []
