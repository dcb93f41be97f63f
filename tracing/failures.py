"""How an error reaches the user: a short message and an exit code, never a traceback."""

import os

from streamscope.common.host_limits import NEEDS_LINUX
from streamscope.common.saving import full_disk
from streamscope.tracing.records import Failed

BAD_INPUT = 2
FAILURE = 1


def describe(error: Exception) -> Failed:
    if os.environ.get("STREAMSCOPE_TRACEBACK"):
        raise error
    if isinstance(error, ValueError):
        return Failed(str(error), BAD_INPUT)
    if isinstance(error, ModuleNotFoundError):
        if error.name == "triton":
            remedy = NEEDS_LINUX
        else:
            remedy = "Install streamscope's dependencies: pip install . in its folder."
        return Failed(f"{error.name} is not installed. {remedy}", FAILURE)
    if isinstance(error, MemoryError):
        return Failed("there is no memory left. Use a smaller --context, --ubatch or model.", FAILURE)
    if isinstance(error, OSError) and error.errno and (cause := full_disk(error)):
        return Failed(f"cannot write {error.filename or 'the output'}: {cause}", FAILURE)
    if isinstance(error, RuntimeError | OSError):
        return Failed(str(error), FAILURE)
    return Failed(f"{type(error).__name__}: {error}\nSet STREAMSCOPE_TRACEBACK=1 to see where.", FAILURE)
