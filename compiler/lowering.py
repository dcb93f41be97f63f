"""Walks a kernel's IR and writes one C function, which runs one program of the grid."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from streamscope.compiler import (
    checks,
    control,
    elementwise,
    memory,
    products,
    reductions,
    shapes,
    worst_case,
)
from streamscope.compiler.ir import Block, Op, Type, UnsupportedKernelError
from streamscope.compiler.parser import parse
from streamscope.compiler.scope import Scope
from streamscope.compiler.used_rows import masks_of_used_rows
from streamscope.compiler.values import C_TYPES, Value, c_string, c_type, scalar

_RULES = {
    name: rule
    for module in (checks, control, elementwise, memory, products, reductions, shapes, worst_case)
    for name, rule in module.RULES.items()
}
_YIELDS = ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")

# How Triton's launcher makes a number fit its parameter. It does not round a bf16, but cuts it short.
_NARROWED = {"i1": "{} & 1", "f16": "round_to_f16({})", "bf16": "bf16_from_bits(bf16_to_bits({}))"}

# gcc vectorises these only in a loop of their own.
_ALWAYS_TILED = ("math.exp", "arith.select")
_REPEATING = ("tt.broadcast", "tt.expand_dims")
_LONGEST_EXPRESSION = 400
_MAX_STACK_BYTES = 48 << 20  # stream.c gives each worker 64 MiB


def lower(ir_text: str, *, checked: bool = False, names: Sequence[str] = (), worst_at: str = "") -> str:
    """C source for a kernel. A checked one returns a message in place of a stray access.

    `names` is what those messages call the arguments, if the IR's own names will not do.
    `worst_at` is for worst_case.py.
    """
    kernel, functions = parse(ir_text)
    if worst_at:
        for function in functions.values():
            worst_case.assume_the_worst(function, worst_at)
    return _Lowering(kernel, functions, checked).source(names)


class _Lowering(Scope):
    def __init__(self, kernel: Op, functions: dict[str, Op], checked: bool) -> None:
        super().__init__(functions, checked)
        self._kernel = kernel
        self._last_location = ""
        self.row_masks = masks_of_used_rows(kernel)
        self._users: dict[str, list[Op]] = defaultdict(list)
        for op in kernel.walk():
            for name in op.operands:
                self._users[name].append(op)

    def source(self, names: Sequence[str]) -> str:
        self.c.line('#include "prelude.h"\n')
        with self.c.block(
            "const char *program(const Argument *args, const int *program_id, const int *grid)"
        ):
            self._read_arguments(self._kernel.regions[0][0], names)
            checks.check_start(self, self._kernel)
            control.lower_function(self, self._kernel)
        if self.c.stack_bytes > _MAX_STACK_BYTES:
            raise UnsupportedKernelError(f"{self.c.stack_bytes >> 20} MiB of tiles", self._kernel.location)
        return "\n".join(filter(str.strip, self.c.lines)) + "\n"

    def _read_arguments(self, entry: Block, names: Sequence[str]) -> None:
        self._check_types(self._kernel)
        for i, (name, type_) in enumerate(entry.arguments):
            member = "pointer" if type_.is_pointer else "real" if type_.is_float else "integer"
            text = f"({c_type(type_.element)})args[{i}].{member}"
            argument = self.c.evaluate(name, scalar(_NARROWED.get(type_.element, "{}").format(text), type_))
            self.values[name] = replace(argument, origin=i if type_.is_pointer else None)
            self.parameters.append(names[i] if names else name.lstrip("%"))

    def lower_block(self, block: Block) -> list[Value]:
        for op in block.ops:
            if op.name in _YIELDS:
                return self.operands(op)
            self._check_types(op)
            if op.name not in _RULES:
                raise UnsupportedKernelError(f"the operation {op.name}", op.location)
            first_line = len(self.c.lines)
            results = zip(op.results, _RULES[op.name](self, op), strict=True)
            self.bind(op.results, [self._settle(op, name, value) for name, value in results], op)
            self._credit(op, first_line)
        return []

    def _settle(self, op: Op, name: str, value: Value) -> Value:
        """Decide whether a result stays an expression, or is computed now into a variable."""
        if value.tile or op.name == "arith.constant":
            return value
        value = replace(value, used_rows=self.used_rows(name, value.type))
        if op.name == "arith.cmpi" and name in self.row_masks.values() and self.results is None:
            self._count_rows(name, value)
        if not value.type.shape or len(value.at(("i",) * len(value.type.shape))) > _LONGEST_EXPRESSION:
            return self.c.evaluate(name, value)
        if value.type.is_float and op.name in elementwise.RULES:
            users = self._users[name]
            if op.name in _ALWAYS_TILED or len(users) > 1 or any(user.name in _REPEATING for user in users):
                return self.c.evaluate(name, value)
        return value

    def _count_rows(self, name: str, mask: Value) -> None:
        if count := mask.true_prefix(0, ("0",) * len(mask.type.shape)):
            rows = scalar(f"shorter({count}, {mask.type.shape[0]})", Type("i32"))
            self.row_counts[name] = self.c.evaluate("used_rows", rows).scalar

    def _credit(self, op: Op, first_line: int) -> None:
        """Mark the C that an operation produced with the kernel's line that it came from."""
        first_line += first_line < len(self.c.lines) and self.c.lines[first_line].isspace()
        if first_line < len(self.c.lines) and op.location not in (self._last_location, "?"):
            self._last_location = op.location
            self.c.lines[first_line] += f"  // {c_string(op.location)[1:-1]}"

    @staticmethod
    def _check_types(op: Op) -> None:
        for type_ in op.types:
            if (element := type_.element.lstrip("*")) not in C_TYPES:
                what = "8-bit floats" if element.startswith("f8") else f"the type {element}"
                raise UnsupportedKernelError(what, op.location)
