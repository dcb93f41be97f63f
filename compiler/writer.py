"""Writes C: lines, blocks, loops over a shape, and variables."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from streamscope.compiler.ir import Type
from streamscope.compiler.values import WIDEST_VECTOR, Index, Value, c_type, element_bytes, variable

# `tl.sort` and `tl.flip` reshape to (2, 2, 2, ...). A C compiler takes minutes to unroll such nests.
_DEEPEST_NEST = 4
_LARGEST_BURST = 256  # bytes. A processor stalls on more prefetches than these at once


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.stack_bytes = 0
        self._depth = 0
        self._name_counts: Counter[str] = Counter()
        self._bursts: dict[str, tuple[int, int]] = {}  # by the name of the address: its line, and its bytes

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def free_line(self) -> int:
        """The number of a line that may be added to later."""
        self.line("")
        return len(self.lines) - 1

    @contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loops(self, shape: tuple[int, ...], first_axis: int = 0, rows: str | None = None) -> Iterator[Index]:
        """Visit every index of a shape, the last axis innermost. With `rows`, the first axis ends there."""
        index = tuple(f"i{axis}" if size > 1 else "0" for axis, size in enumerate(shape, first_axis))
        counters = [(i, size) for i, size in zip(index, shape, strict=True) if size > 1]
        with ExitStack() as stack:
            if len(counters) > _DEEPEST_NEST and math.prod(shape).bit_count() == 1 and not rows:
                stack.enter_context(self._flat_loop(counters))
            else:
                for i, size in counters:
                    end = rows if rows and i == "i0" else size
                    # gcc would unroll a short loop before it has tried to vectorise it.
                    hint = "ROLLED " if i == index[-1] and 4 <= size <= WIDEST_VECTOR else ""
                    stack.enter_context(self.block(f"{hint}for (int {i} = 0; {i} < {end}; {i}++)"))
            yield index

    @contextmanager
    def _flat_loop(self, counters: list[tuple[str, int]]) -> Iterator[None]:
        """One loop in place of many. Sizes are powers of two, so each index is some bits of its counter."""
        flat, inside = self.name("flat"), math.prod(size for _, size in counters)
        with self.block(f"for (int {flat} = 0; {flat} < {inside}; {flat}++)"):
            indices = []
            for i, size in counters:
                inside //= size
                indices.append(f"{i} = {flat} >> {inside.bit_length() - 1} & {size - 1}")
            self.line(f"int {', '.join(indices)};")
            yield

    def name(self, hint: str) -> str:
        """A new C name that keeps the kernel's own. The number sets it apart from any keyword."""
        stem = re.sub(r"^[^A-Za-z]+|(_\d+)*(#\d+)?$|\W", "", hint, flags=re.ASCII) or "t"
        stem = stem.lower() if stem.isupper() else stem  # capitals are for macros, such as M_PI_2
        self._name_counts[stem] += 1
        return f"{stem}_{self._name_counts[stem]}"

    def declare(self, hint: str, type_: Type, used_rows: str | None = None) -> Value:
        """A new variable, not yet set."""
        name = self.name(hint)
        sizes = "".join(f"[{size}]" for size in type_.shape)
        self.line(f"{c_type(type_.element)} {name}{sizes}{' ALIGNED' if sizes else ''};")
        self.stack_bytes += type_.size * max(4, element_bytes(type_.element))
        return replace(variable(name, type_), used_rows=used_rows)

    def assign(self, target: Value, source: Value) -> None:
        shape = target.type.shape
        if len(shape) > 1 and shape[0] > 1 and not target.used_rows and self._bursts_of(source):
            with self.loops(shape[:1]) as row:
                self.spread_prefetches(source, row[0], shape[0])
                with self.loops(shape[1:], 1) as rest:
                    self.line(f"{target.at(row + rest)} = {source.at(row + rest)};")
            return
        with self.loops(shape, rows=target.used_rows) as index:
            self.line(f"{target.at(index)} = {source.at(index)};")

    def evaluate(self, hint: str, value: Value) -> Value:
        """Compute a value now, into a new variable. What was known about it still holds."""
        if value.type.shape:
            result = self.declare(hint, value.type, value.used_rows)
            self.assign(result, value)
        else:
            result = variable(self.name(hint), value.type)
            self.line(f"{c_type(value.type.element)} {result.scalar} = {value.scalar};")
        return replace(
            result, steps=value.steps, multiple=value.multiple, constant=value.constant, origin=value.origin
        )

    def as_tile(self, hint: str, value: Value) -> Value:
        return value if value.tile else self.evaluate(hint, value)

    def prefetch(self, address: str, n_bytes: int) -> str:
        """All at once, for now. A value that has the returned name in its `reads` may spread it out."""
        name = self.name("ahead")
        self.line(f"const char *{name} = {address};")
        if n_bytes > _LARGEST_BURST:
            self._bursts[name] = len(self.lines), n_bytes
        self.line(f"prefetch({name}, {n_bytes}, 0, 1);")
        return name

    def spread_prefetches(self, value: Value, part: str, n_parts: int) -> None:
        """Move the prefetches of this value's loads here, into the loop that computes it."""
        for name in self._bursts_of(value):
            line, n_bytes = self._bursts.pop(name)
            self.lines[line] = ""
            self.line(f"prefetch({name}, {n_bytes}, {part}, {n_parts});")

    def _bursts_of(self, value: Value) -> list[str]:
        return [name for name in self._bursts if name in value.reads | value.reads_elsewhere]
