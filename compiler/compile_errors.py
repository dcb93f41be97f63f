"""Triton's compile errors, cut down to the file, the line and the cause."""

import ast
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure

from streamscope.compiler.listings import with_helpers

_PARENTHESES = "`&` is applied before `<`, so write (a < n) & (b < k), with the parentheses."
# Habits from PyTorch, by how they look in the line. Triton's own messages for these mislead.
_HINTS = {
    r"_ptr\[": "A pointer cannot be indexed: use tl.load(ptr + offs) or tl.store(ptr + offs, value).",
    r"\bprint\((?![\"'])": 'In a kernel, print takes a label first: print("x", x).',
    r"(?<![\w.])(sum|abs|len|int)\(|(?<![\w.])(max|min)\(\w+\)": (
        "Python's own functions cannot look into a block. Use tl.sum, tl.max, tl.abs, x.shape or x.to(...)."
    ),
    r"for \w+ in \w+(:|\])": "A block is no list. Work on all of it at once, or loop over a range(...).",
    r" @ ": "A kernel has no `@`. For two tiles use tl.dot. For a vector, multiply and then use tl.sum.",
    r"[<>]=? *\w+ *[&|] *\w+ *[<>]": _PARENTHESES,  # Triton 3.9 accepts it, and then fails on something else
    r"\*\*": "A block has no power operator: write x * x.",
    r"\.mean\(": "Triton has no mean: write tl.sum(x) / n, where n counts only the elements that exist.",
}
# And by what Triton says.
_HINTS_BY_CAUSE = {
    "Boolean value of Tensor with more than one value": (
        "An `if` takes one way for the whole block, and this condition has a value for each element. Give it "
        "to tl.load and tl.store as mask=, or choose with tl.where."
    ),
    "must be a power of 2": (
        "Round the block's size up with triton.next_power_of_2 at the launch, and mask what sticks out."
    ),
    "arguments must be of type tl.constexpr": (
        "A block's size must be known when compiling. Declare the parameter as BLOCK: tl.constexpr."
    ),
    "multiple comparison": _PARENTHESES,
    "__setitem__": "A block cannot be changed in part. Make a new one: x = tl.where(mask, value, x).",
    "invalid operands of type pointer": "A pointer is an address. Get the values there with tl.load.",
    "Loop-carried variable": (
        "A variable keeps its type and shape through a loop. Start a sum with 0.0, or a block with tl.zeros."
    ),
    "Cannot make_shape_compatible": "For a tile from two ranges, write rows[:, None] and columns[None, :].",
}
_BAD_INDEX = "Did you forget to add @triton.jit|unsupported tensor index"  # the first, for a mask
_NO_INDEXING = (
    "a block cannot be indexed by a mask, a number or a slice, since its size is fixed. To leave elements "
    "out, give the condition to tl.load and tl.store as mask=, or choose with tl.where."
)


class KernelCompileError(ValueError):
    """The kernel is not valid Triton, on any device."""


@contextmanager
def readable_compile_errors(kernel: Any) -> Iterator[None]:
    try:
        yield
    except CompilationError as error:
        raise KernelCompileError(_explain(kernel, error)) from error
    except RuntimeError as error:
        if not str(error).startswith("Unsupported function referenced"):
            raise
        raise KernelCompileError(_explain_foreign_call(kernel, error)) from error


def _explain_foreign_call(kernel: Any, error: RuntimeError) -> str:
    """Triton finds this while it hashes the source, and does not say where."""
    name = "".join(re.findall(r"<(?:built-in )?(?:method|function) (\w+)", str(error))[:1])
    cause = "a kernel can call only Triton's functions (`tl.`) and others with @triton.jit, and not torch's"
    for function in (each.fn for each in with_helpers(kernel)):
        lines, first = inspect.getsourcelines(function)
        for number, line in enumerate(lines, first):
            if name and re.search(rf"(?<!tl\.)\b{name}\(", line):
                return f"{PurePath(inspect.getfile(function)).name}:{number}: {cause}\n    {line.strip()}"
    return f"{kernel.__name__}: {cause} ({error})"


def _explain(kernel: Any, error: BaseException) -> str:
    """Triton raises one error for each call on the way in, and counts lines from the function's `def`."""
    ours = {function.src: function for function in with_helpers(kernel)}
    place, code, node = kernel.__name__, "", None
    while True:
        if isinstance(error, CompilationError) and error.src in ours and hasattr(error.node, "lineno"):
            function = ours[error.src].fn
            lines, first = inspect.getsourcelines(function)
            i = next(i for i, line in enumerate(lines) if re.match(r"\s*def ", line)) + error.node.lineno - 1
            place = f"{PurePath(inspect.getfile(function)).name}:{first + i}"
            code, node = f"\n    {lines[i].strip()}", error.node
        if error.__cause__ is None:
            break
        error = error.__cause__
    cause = str(getattr(error, "error_message", None) or "" if isinstance(error, CompilationError) else error)
    if isinstance(error, CompilationError) and isinstance(error.node, str):
        cause = str(error.src)  # for a name that it refuses, Triton puts the message in place of the source
    if isinstance(error, CompileTimeAssertionFailure):
        cause = f"static_assert failed. {cause}".strip()
    cause = re.sub(r"""^\w+\((['"])(.*)\1\)$""", r"\2", cause)  # some come as the repr of an exception
    if isinstance(node, ast.Subscript) and re.search(_BAD_INDEX, cause):
        cause = "a pointer has no elements" if "_ptr[" in code else _NO_INDEXING
    hints = [hint for sign, hint in _HINTS.items() if re.search(sign, code)]
    hints += [hint for sign, hint in _HINTS_BY_CAUSE.items() if sign in cause and hint not in hints]
    hint = "".join(f"\n{each}" for each in hints)
    return f"{place}: Triton cannot compile this: {cause or type(error).__name__}{code}{hint}"
