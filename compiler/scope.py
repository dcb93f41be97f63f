"""What the lowering of each operation works with: the writer, and the values defined so far."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from streamscope.compiler.ir import Block, Op, Type
from streamscope.compiler.values import Value
from streamscope.compiler.writer import Writer


class Loop(NamedTuple):
    step: str  # C for how many times the body has run
    only_reads: bool  # nothing in it writes to a tensor
    op: Op
    before: int  # a free line just before it, for what must live through all of its steps
    after: list[str]  # lines to write behind it


def _makes_pointer(op: Op) -> bool:
    """From a number or from memory, and not from another pointer."""
    return op.name == "tt.int_to_ptr" or (op.name == "tt.load" and op.types[0].element.startswith("**"))


class Scope(ABC):
    def __init__(self, functions: dict[str, Op], checked: bool) -> None:
        self.functions = functions
        self.c = Writer()
        self.checked = checked
        self.values: dict[str, Value] = {}  # by IR name
        self.definitions: dict[str, Op | None] = {}  # the operation that gave each of those
        self.parameters: list[str] = []
        self.block_arguments: dict[str, list[Value]] = {}  # by block label
        self.results: list[Value] | None = None  # inside a helper: where `return` puts its values
        self.loop: Loop | None = None  # the innermost one
        self.row_masks: dict[str, str] = {}  # see used_rows.py
        self.row_counts: dict[str, str] = {}  # for each of those masks, C for how many rows it keeps
        self.makes_pointers = any(_makes_pointer(op) for each in functions.values() for op in each.walk())

    def operands(self, op: Op) -> list[Value]:
        return [self.values[name] for name in op.operands]

    def used_rows(self, name: str, type_: Type) -> str | None:
        """C for how many of a value's rows are needed, if that may be less than all."""
        is_cut = type_.shape and self.results is None
        return self.row_counts.get(self.row_masks.get(name, "")) if is_cut else None

    def declare(self, name: str, type_: Type) -> Value:
        """A variable for the IR's value of this name."""
        return self.c.declare(name, type_, self.used_rows(name, type_))

    def bind(self, names: Sequence[str], values: Sequence[Value], op: Op | None = None) -> None:
        self.values.update(zip(names, values, strict=True))
        self.definitions.update(dict.fromkeys(names, op))

    @abstractmethod
    def lower_block(self, block: Block) -> list[Value]:
        """Write a block's operations, and return the values that it yields."""


# Writes the C for one operation, and returns its results.
Rule = Callable[[Scope, Op], list[Value]]
