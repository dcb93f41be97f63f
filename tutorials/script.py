"""A lesson's script fails as the commands do: with a short message and an exit code, not a traceback."""

import importlib
import sys
from collections.abc import Callable

from streamscope.common.interrupts import INTERRUPTED, exit_soon_after_ctrl_c
from streamscope.common.text import printable
from streamscope.tracing.failures import describe


def run_lesson(main: Callable[[], None]) -> None:
    exit_soon_after_ctrl_c()
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        _fail(error)


def require_torch_and_triton() -> None:
    """Each folder of lessons calls this before a script's own imports can fail."""
    try:
        for name in ("triton", "torch"):
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        _fail(error)


def _fail(error: Exception) -> None:
    failure = describe(error)
    print(f"streamscope: {printable(failure.message)}", file=sys.stderr)
    sys.exit(failure.exit_code)
