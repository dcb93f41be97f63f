"""Takes one wait or guard out of the running code, and puts it back.

They are found by the syntax of CUDA's calls, never by our wording, so one that is added later is tried too.
"""

import ast
import inspect
from contextlib import contextmanager
from functools import reduce
from types import CodeType, ModuleType
from typing import NamedTuple

_WAITS = {"synchronize", "synchronize_event", "wait_event", "_wait_until_empty", "record"}
_GUARDS = {
    "stream",
    "on_stream",
    "made_current",
    "catch_warnings",
    "_without_garbage_collection",
}  # as in `with torch.cuda.stream(...)`
_SAFE_OPTIONS = {"non_blocking", "priority", "pin_memory", "external", "capture_error_mode", "keep_alive"}


class Mutant(NamedTuple):
    module: ModuleType
    function: str  # its qualified name
    change: str
    tree: ast.Module

    def __str__(self):
        return f"{self.function}: {self.change}"


def _functions(tree):
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{name}", method) for name, method in _functions(node))


def _called(node):
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def _changes(node):
    """Each is a description, the part to change, and the source of what takes its place."""
    match node:
        case ast.Expr(value) if _called(value) in _WAITS:
            yield f"no {ast.unparse(value.func)}", value, "None"
        case ast.Assign([ast.Attribute() | ast.Subscript() as target], value) if _called(value) == "record":
            yield f"no event in {ast.unparse(target)}", value, "None"
        case ast.withitem(guard) if _called(guard) in _GUARDS:
            yield f"not inside {ast.unparse(guard.func)}", guard, "memoryview(b'')"  # any idle `with`
        case ast.Call(function, arguments, keywords):
            for option in (each for each in keywords if each.arg in _SAFE_OPTIONS):
                others = [each for each in keywords if each is not option]
                yield f"no {option.arg}", node, ast.unparse(ast.Call(function, arguments, others))
            if _called(node) == "query":
                yield f"{ast.unparse(function)} says yes", node, "True"
            elif _called(node) == "record" and arguments:
                yield f"{ast.unparse(function)} on the current stream", node, f"{ast.unparse(function)}()"
            elif _called(node) == "pop" and not arguments:
                pool = ast.unparse(function.value)
                yield f"what is in use stays in {pool}", node, f"{pool}[-1]"


class _Replace(ast.NodeTransformer):
    def __init__(self, part, source):
        self._part, self._source = part, source

    def visit_Call(self, node):
        if all(getattr(node, name) == getattr(self._part, name) for name in node._attributes):
            return ast.parse(self._source, mode="eval").body
        return self.generic_visit(node)


def mutants_of(module):
    source = inspect.getsource(module)
    for name, function in _functions(ast.parse(source)):
        for node in ast.walk(function):
            for change, part, new in _changes(node):
                yield Mutant(module, name, change, _Replace(part, new).visit(ast.parse(source)))


@contextmanager
def applied(mutant):
    """Swaps the code inside the function, so that it changes for everything that has imported it."""
    names = mutant.function.split(".")
    function = inspect.unwrap(reduce(getattr, names, mutant.module))
    for inside in ("__func__", "func", "fget"):  # of a class method, a cached property, a property
        function = getattr(function, inside, function)
    code = compile(mutant.tree, mutant.module.__file__, "exec")
    for name in names:
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original
