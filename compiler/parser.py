"""Reads the printed form of Triton IR, since not every Triton lets Python read an attribute.

The printer puts one operation on a line. A line that ends with `{` opens one of its regions, a line
that starts with `}` closes it, and a line that starts with `^` begins a block.
"""

import re
from collections import ChainMap
from collections.abc import Iterator
from pathlib import PurePath

from streamscope.compiler.ir import Block, Op, Type
from streamscope.compiler.listings import LOCATION

_OPERATION = re.compile(r'(?:(%[^=]+?) = )?"?([\w.]+)"?(.*)')
_NAME = re.compile(r"%[\w.$\\-]+")
_VALUE = re.compile(rf"{_NAME.pattern}(?:#\d+)?")
_STRING = re.compile(r'"([^"]*)"')
_STRING_OR_LOCATION = re.compile(rf'("[^"]*")|({LOCATION.pattern})')
_SYMBOL = re.compile(r"@[\w.$]+")
_ATTRIBUTES = re.compile(r"\{[^{}]*\}|\w+ = \w+")
_POINTER = re.compile(r"!tt\.ptr<(\**\w+)(?:, [^<>]*)?>")  # an address space means nothing to a CPU
_TYPE = re.compile(r"tensor<((?:\d+x)*)(\**\w+)>|(\*+\w+|\b(?:i\d+|b?f\d+\w*)\b)")
_ALIAS = re.compile(r"^(#loc\d*) = (.*)$", re.MULTILINE)
_FILE_OR_ALIAS = re.compile(r'"([^"]*)":(\d+)|(#loc\d*)')


def parse(text: str) -> tuple[Op, dict[str, Op]]:
    """The kernel, which is the module's public function, and every function by its name."""
    lines = (line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#"))
    module = _Parser(lines, dict(_ALIAS.findall(text))).operation(next(lines))
    functions = module.regions[0][0].ops
    return next(op for op in functions if op.text.startswith(" public")), {op.symbol: op for op in functions}


class _Parser:
    def __init__(self, lines: Iterator[str], location_aliases: dict[str, str]) -> None:
        self._lines = lines
        self._aliases = location_aliases
        self._visible: ChainMap[str, str] = ChainMap()  # from a printed name to ours
        self._taken: set[str] = set()

    def operation(self, line: str) -> Op:
        match = _OPERATION.fullmatch(_without_locations(line))
        assert match, f"not an operation: {line}"
        results, name, text = match.groups()
        strings, text = [_unescaped(each) for each in _STRING.findall(text)], _STRING.sub('""', text)
        results = _result_names(self._renamed(results or ""))
        self._visible = self._visible.new_child()  # what a loop or a function names is its own
        text = self._renamed(text)
        op = Op(name, results, _VALUE.findall(text), text, _types(text), strings=strings)
        while line.endswith("{"):
            region, line = self._region()
            op.regions.append(region)
        self._visible = self._visible.parents
        if name == "tt.func":
            op.regions[0][0].arguments = _arguments(text)
        op.location = self._source_line(_locations(line)) or "?"
        return op

    def _region(self) -> tuple[list[Block], str]:
        """The region's blocks, and the line that closes it."""
        blocks: list[Block] = []
        self._visible = self._visible.new_child()
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                arguments = _arguments(self._renamed(_without_locations(line)))
                blocks.append(Block(re.split(r"[(:]", line[1:])[0], arguments))
                continue
            if not blocks:
                blocks.append(Block())
            blocks[-1].ops.append(self.operation(line))
        self._visible = self._visible.parents
        return blocks or [Block()], line

    def _renamed(self, text: str) -> str:
        """The printer uses a name again once its region has ended. Here each value has a name of its own."""

        def own_name(printed: re.Match[str]) -> str:
            if (name := printed[0]) not in self._visible:
                while name in self._taken:
                    name += f"_{len(self._taken)}"
                self._taken.add(name)
                self._visible[printed[0]] = name
            return self._visible[printed[0]]

        return _NAME.sub(own_name, text)

    def _source_line(self, text: str) -> str | None:
        """The innermost line of a chain of calls that is not in Triton's own library."""
        for path, line, alias in _FILE_OR_ALIAS.findall(text):
            if alias and (found := self._source_line(self._aliases[alias])):
                return found
            if path and "/triton/language/" not in path:
                return f"{PurePath(_unescaped(path)).name}:{line}"
        return None


def _without_locations(line: str) -> str:
    """A string is kept whole, even if some of it looks like a location."""
    return _STRING_OR_LOCATION.sub(r"\1", line)


def _locations(line: str) -> str:
    return "".join(location for _, location in _STRING_OR_LOCATION.findall(line))


def _unescaped(string: str) -> str:
    """The printer gives a quote, or a byte that is not ASCII, as a backslash and two hex digits."""
    raw = re.sub(
        rb"\\(\\|[0-9A-F]{2})", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), string.encode()
    )
    return raw.decode(errors="replace")


def _result_names(text: str) -> list[str]:
    """`%a:2` is short for two results, used as `%a#0` and `%a#1`."""
    names: list[str] = []
    for group in filter(None, text.split(", ")):
        name, _, count = group.partition(":")
        names += [f"{name}#{i}" for i in range(int(count))] if count else [name]
    return names


def _types(text: str) -> list[Type]:
    # Names and attributes go first: a variable may be called `f32`, and a dot's precision `bf16x3`.
    text = _ATTRIBUTES.sub("", _SYMBOL.sub("", _VALUE.sub("", text)))
    while _POINTER.search(text):  # a pointer may point at a pointer
        text = _POINTER.sub(r"*\1", text)
    return [
        Type(element or scalar, tuple(int(size) for size in shape.split("x")[:-1]))
        for shape, element, scalar in _TYPE.findall(text)
    ]


def _arguments(text: str) -> list[tuple[str, Type]]:
    inside = text.partition("(")[2].partition(")")[0]
    return list(zip(_VALUE.findall(inside), _types(inside), strict=True))
