"""A kernel's code as a learner reads it: with its helpers, and without debug information or paths."""

import re
from typing import Any

LOCATION = re.compile(r' loc\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"]|\([^()]*\))*\))*\)')
_PTX_DEBUG_LINE = re.compile(r"\s*(\.loc\s|\.file\s|\$L__(tmp|func_)\w+:|$)")


def without_locations(ir: str) -> str:
    return "\n".join(LOCATION.sub("", line) for line in ir.splitlines() if not line.startswith("#loc"))


def without_debug_lines(ptx: str) -> str:
    code = re.split(r"\.section\s+\.debug", ptx)[0]
    return "\n".join(line for line in code.splitlines() if not _PTX_DEBUG_LINE.match(line))


def with_helpers(kernel: Any) -> list[Any]:
    """A kernel, and every `@triton.jit` function that it reaches by name."""
    functions = [kernel]
    for function in functions:
        for name in function.fn.__code__.co_names:
            helper = function.fn.__globals__.get(name)
            if isinstance(helper, type(kernel)) and not any(helper is each for each in functions):
                functions.append(helper)
    return functions
