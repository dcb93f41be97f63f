"""The compiler's one idea: a tensor is a function from indices to a C expression.

`offs * 64 + 1` makes no array; it is the text `((i0 * 64) + 1)`, written out inside the loops of
whatever finally uses it. Only reductions, `dot`, loop-carried values, costly values and some loads
get a tile, an array on the stack. What is left is plain loops, which the C compiler vectorises.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from streamscope.compiler.ir import Type

Index = tuple[str, ...]

# A narrow float is only a storage format. In expressions and tiles it is a float, already rounded.
C_TYPES = {
    "i1": "uint8_t",
    "i8": "int8_t",
    "i16": "int16_t",
    "i32": "int32_t",
    "i64": "int64_t",
    "f8E5M2": "float",
    "f16": "float",
    "bf16": "float",
    "f32": "float",
    "f64": "double",
}
NARROW_FLOATS = ("f8E5M2", "f16", "bf16")
WIDEST_VECTOR = 16  # floats, on any CPU


@dataclass(frozen=True)
class Rows:
    """C variables that say where a loaded block lies, still in its storage format."""

    start: str
    stride: str
    element: str
    ahead: str  # C for how many elements further on the loop's next step is likely to load
    below: str  # if it is only some columns of its rows: C for this step's share of the next program's rows


@dataclass(frozen=True)
class Value:
    type: Type
    at: Callable[[Index], str]

    # How much an integer or a pointer grows from one element to the next along each axis, where that
    # is known when compiling. A pointer whose last step is 1 has rows that are contiguous in memory.
    steps: tuple[int | None, ...] | None = None
    multiple: int = 1  # a power of two that an integer's first element is known to be a multiple of
    bounds: tuple[int, int] | None = None  # the least and the most that an integer can be
    constant: int | None = None  # an integer that is the same everywhere, and known when compiling

    # For a mask such as `offs < n`, which along an axis is true for a while and then false: how many
    # elements are true, given the axis and the index at its start. None if it may be of another form.
    prefix: Callable[[int, Index], str | None] | None = None
    everywhere: str | None = None  # for a mask: a C condition under which all of it is true

    rows: Rows | None = None  # for a load that was not copied to a tile
    tile: str | None = None  # the array that holds exactly this value
    used_rows: str | None = None  # C for how many rows of that array are set: see used_rows.py
    transpose_of: "Value | None" = None
    reshape_of: "Value | None" = None
    origin: int | None = None  # the kernel argument that a pointer was derived from

    # The tiles that the expression reads at its own index, and those that it reads at some other.
    reads: frozenset[str] = frozenset()
    reads_elsewhere: frozenset[str] = frozenset()

    @property
    def scalar(self) -> str:
        return self.at(())

    def step(self, axis: int) -> int | None:
        return self.steps[axis] if self.steps else None

    def true_prefix(self, axis: int, index: Index) -> str | None:
        if self.step(axis) == 0:
            return f"({self.at(index)} ? INT32_MAX : 0)"
        return self.prefix(axis, index) if self.prefix else None

    def all_true(self) -> str | None:
        shape = self.type.shape
        is_uniform = all(size == 1 or self.step(axis) == 0 for axis, size in enumerate(shape))
        return self.at(("0",) * len(shape)) if is_uniform else self.everywhere


def variable(name: str, type_: Type) -> Value:
    """A C scalar or array."""
    return Value(
        type_,
        lambda index: name + "".join(f"[{i}]" for i in index),
        tile=name,
        reads=frozenset([name] if type_.shape else []),
    )


def scalar(text: str, type_: Type) -> Value:
    """A C expression with no indices in it."""
    return Value(type_, lambda _: text)


def largest_power_in(number: int) -> int:
    """The largest power of two that divides it, up to a limit that still holds when an int32 wraps around."""
    return math.gcd(number, 1 << 30)


def replace_at(index: Index, axis: int, position: str) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def c_type(element: str) -> str:
    """The C type of one element in an expression or a tile."""
    if element.startswith("*"):
        pointee = element[1:]
        return f"{pointee if pointee in NARROW_FLOATS else c_type(pointee)} *"
    return C_TYPES[element]


def c_string(text: str) -> str:
    """A C literal. A quote, a backslash or a control character is given by its number."""
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\{ord(match[0]):03o}", text) + '"'


def element_bytes(element: str) -> int:
    """The size of one element in memory."""
    return 8 if element.startswith("*") else max(1, int(element.lstrip("bfi").partition("E")[0]) // 8)
