"""Triton's compile errors, cut down to the file, the line and the cause."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure

from streamscope.runtime.launch import with_helpers


class KernelCompileError(ValueError):
    """The kernel is not valid Triton, on any device."""


@contextmanager
def readable_compile_errors(kernel: Any) -> Iterator[None]:
    try:
        yield
    except CompilationError as error:
        raise KernelCompileError(_explain(kernel, error)) from error


def _explain(kernel: Any, error: BaseException) -> str:
    """Triton raises one error for each call on the way in, and counts lines from the function's `def`."""
    ours = {function.src: function for function in with_helpers(kernel)}
    place, code = kernel.__name__, ""
    while True:
        if isinstance(error, CompilationError) and error.src in ours and hasattr(error.node, "lineno"):
            function = ours[error.src].fn
            lines, first = inspect.getsourcelines(function)
            i = next(i for i, line in enumerate(lines) if re.match(r"\s*def ", line)) + error.node.lineno - 1
            place = f"{PurePath(inspect.getfile(function)).name}:{first + i}"
            code = f"\n    {lines[i].strip()}"
        if error.__cause__ is None:
            break
        error = error.__cause__
    cause = str(getattr(error, "error_message", None) or "" if isinstance(error, CompilationError) else error)
    if isinstance(error, CompileTimeAssertionFailure):
        cause = f"static_assert failed. {cause}".strip()
    cause = re.sub(r"""^\w+\((['"])(.*)\1\)$""", r"\2", cause)  # some come as the repr of an exception
    return f"{place}: Triton cannot compile this: {cause or type(error).__name__}{code}"
