"""Triton IR as plain data: operations in blocks in regions."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field


class UnsupportedKernelError(ValueError):
    """The kernel uses Triton that the `cpu` device cannot compile."""

    def __init__(self, what: str, location: str) -> None:
        super().__init__(
            f"{location}: the cpu device does not support {what}. Run this kernel with --device interpreter."
        )


@dataclass(frozen=True)
class Type:
    element: str  # "f32", "i1", "*bf16" and so on
    shape: tuple[int, ...] = ()

    @property
    def is_pointer(self) -> bool:
        return self.element.startswith("*")

    @property
    def is_float(self) -> bool:
        return self.element in ("f8E5M2", "f16", "bf16", "f32", "f64")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Block:
    label: str = ""
    arguments: list[tuple[str, Type]] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)


@dataclass
class Op:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # all that follows the name, for the attributes that only one operation has
    types: list[Type]  # every type after the operands, in the order printed
    location: str = "?"  # "file.py:12"
    regions: list[list[Block]] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)  # each is left as "" in the text

    @property
    def symbol(self) -> str:
        """The function that this operation defines or calls."""
        return str(re.findall(r"@([^(]*)", self.text)[0]).replace('""', "".join(self.strings[:1]))

    def integer(self, attribute: str) -> int:
        return int(re.findall(rf"\b{attribute} = (-?\d+)", self.text)[0])

    def walk(self) -> Iterator["Op"]:
        """This operation, and every one nested in it."""
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield from op.walk()
