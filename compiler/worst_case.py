"""Where a GPU has a freedom that this CPU never uses, a kernel can be compiled to take it.

A masked load with no `other` may give anything, and a `dot` of fp32 without "ieee" keeps 10 bits of each
operand's 23. A kernel that is right only without these would pass here, and fail there.
"""

from collections.abc import Iterator

from streamscope.compiler.ir import Op, Type
from streamscope.compiler.scope import Rule, Scope
from streamscope.compiler.values import Value

EVERYWHERE = "every line"


def is_risky(op: Op) -> bool:
    if op.name == "tt.load":
        return len(op.operands) == 2 and not op.types[0].element.startswith("**")
    is_tf32 = "inputPrecision = tf32 " in op.text  # tf32x3, bf16x3 and bf16x6 keep nearly all the bits
    return op.name == "tt.dot" and is_tf32 and op.types[0].element == "f32"


def assume_the_worst(function: Op, place: str) -> None:
    """Rewrite the IR at one line, or everywhere."""
    for block in [block for op in function.walk() for region in op.regions for block in region]:
        block.ops = [new for op in block.ops for new in _rewritten(op, place)]


def _rewritten(op: Op, place: str) -> Iterator[Op]:
    if is_risky(op) and place in (EVERYWHERE, op.location):
        if op.name == "tt.load":
            op.operands.append(name := f"{op.results[0]}_other")
            loaded = Type(op.types[0].element[1:], op.types[0].shape)
            yield Op("worst.garbage", [name], [], "", [loaded], op.location)
        else:
            for i in (0, 1):
                name = f"{op.results[0]}_tf32_{i}"
                yield Op("worst.tf32", [name], [op.operands[i]], "", [op.types[i]], op.location)
                op.operands[i] = name
    yield op


def _garbage(scope: Scope, op: Op) -> list[Value]:
    """Infinity spoils a sum, a maximum and a product with zero. A maximum would ignore NaN."""
    (type_,) = op.types
    return [Value(type_, lambda _: "INFINITY" if type_.is_float else "1" if type_.element == "i1" else "85")]


def _tf32(scope: Scope, op: Op) -> list[Value]:
    (exact,) = scope.operands(op)
    cut = Value(exact.type, lambda index: f"f32_from_bits(f32_to_bits({exact.at(index)}) & 0xffffe000)")
    return [scope.c.evaluate(op.results[0], cut)]


RULES: dict[str, Rule] = {"worst.garbage": _garbage, "worst.tf32": _tf32}
