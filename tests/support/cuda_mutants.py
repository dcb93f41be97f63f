"""Takes one wait or guard out of the running code, and puts it back."""

import ast
import inspect
from contextlib import contextmanager
from functools import reduce
from types import CodeType, ModuleType
from typing import NamedTuple

_WAITS = {"synchronize", "wait", "_drain", "_block_until", "_block_until_empty", "_after_pageable_copy"}


class Mutant(NamedTuple):
    module: ModuleType
    function: str  # its qualified name
    change: str
    source: str  # of the whole module

    def __str__(self):
        return f"{self.function}: {self.change}"


def _functions(tree):
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{name}", method) for name, method in _functions(node))


def without_each_wait(module):
    """Found by reading the source, so a wait that is added later is tried too."""
    source = inspect.getsource(module)
    for name, function in _functions(ast.parse(source)):
        for node in ast.walk(function):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                called = ast.unparse(node.value.func)
                if called.rpartition(".")[2] in _WAITS:
                    lines = source.splitlines()
                    lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass"]
                    yield Mutant(module, name, f"no {called}", "\n".join(lines))


def replacing(module, function, old, new):
    source = inspect.getsource(module)
    body = ast.get_source_segment(source, dict(_functions(ast.parse(source)))[function])
    assert body.count(old) == 1, f"{function} must hold {old!r} once"
    return Mutant(module, function, f"{old} -> {new}", source.replace(body, body.replace(old, new)))


@contextmanager
def applied(mutant):
    """Swaps the code inside the function, so that it changes for everything that has imported it."""
    names = mutant.function.split(".")
    function = inspect.unwrap(reduce(getattr, names, mutant.module))
    function = getattr(function, "__func__", function)  # a class method
    code = compile(mutant.source, mutant.module.__file__, "exec")
    for name in names:
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original
