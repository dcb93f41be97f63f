"""Finds the rows of a tile that are never stored, so that they need not be computed.

A program for 64 tokens that is given 20 has a mask such as `offs_m < n_rows` on its store. Going backwards
from there, each operation that works row by row needs only the same first rows of its operands. Only floats
and products count as such, so a row that was left out can never become an address or a condition.
"""

from collections.abc import Iterator

from streamscope.compiler import elementwise
from streamscope.compiler.ir import Op

_ALL = ""  # in place of a mask's name


def masks_of_used_rows(kernel: Op) -> dict[str, str]:
    """For a value whose last rows are unused, the comparison that is true for the rest. All by IR name."""
    entry, *others = kernel.regions[0]
    if others:
        return {}
    # A mask that is made inside a loop could differ from step to step.
    outermost = {name: op for op in entry.ops for name in op.results}
    needs: dict[str, str] = {}
    follows: dict[str, list[str]] = {}  # the operands that need the rows which this value needs
    pending: list[tuple[str, str]] = []

    for op in kernel.walk():
        passed_on = list(_row_by_row(op))
        for operand, result in passed_on:
            follows.setdefault(result, []).append(operand)
        if op.name == "tt.store" and len(op.operands) == 3:
            pending.append((op.operands[1], _row_mask(outermost, op.operands[2])))
        elif op.name == "tt.dot" and passed_on:
            pending.append((op.operands[1], _ALL))
        elif not passed_on and op.name != "scf.yield":
            pending += [(name, _ALL) for name in op.operands]
        if op.name == "scf.while":
            pending += [(name, _ALL) for name in op.regions[1][0].ops[-1].operands]

    while pending:
        name, mask = pending.pop()
        mask = mask if needs.get(name, mask) == mask else _ALL
        if needs.get(name) != mask:
            needs[name] = mask
            pending += [(operand, mask) for operand in follows.get(name, [])]
    return {name: mask for name, mask in needs.items() if mask != _ALL}


def _row_by_row(op: Op) -> Iterator[tuple[str, str]]:
    """Pairs of an operand and a result, where each row of the second depends on that row of the first."""
    if op.name == "scf.for":
        inside, firsts, lasts = op.operands[4::2], op.operands[5::2], op.regions[0][0].ops[-1].operands
        for names, results in [(firsts, inside), (lasts, inside), (inside, op.results)]:
            yield from zip(names, results, strict=False)
    elif op.name == "scf.if":
        for (block,) in op.regions:
            yield from zip(block.ops[-1].operands if block.ops else [], op.results, strict=False)
    elif len(op.results) == 1 and _keeps_rows(op):
        yield from ((name, op.results[0]) for name in op.operands)


def _keeps_rows(op: Op) -> bool:
    if op.name == "tt.reduce":
        return op.integer("axis") > 0
    if op.name == "tt.dot":
        return len(op.types[-1].shape) == 2
    if not op.types or not op.types[-1].is_float or not (shape := op.types[-1].shape):
        return False
    match op.name:
        case "tt.broadcast":
            return op.types[0].shape[0] == shape[0]
        case "tt.expand_dims":
            return op.integer("axis") > 0
    return op.name in elementwise.RULES and op.name != "arith.cmpf"


def _row_mask(definitions: dict[str, Op], name: str) -> str:
    """A comparison along the first axis alone, without which this mask is false."""
    op = definitions.get(name)
    if op is None or not op.types or not (shape := op.types[-1].shape) or shape[0] == 1:
        return _ALL
    if op.name == "arith.cmpi":
        return name if op.types[-1].size == shape[0] else _ALL
    if op.name in ("arith.andi", "tt.broadcast") or (op.name == "tt.expand_dims" and op.integer("axis") > 0):
        return next(filter(None, (_row_mask(definitions, each) for each in op.operands)), _ALL)
    return _ALL
