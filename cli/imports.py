"""Importing torch and Triton is most of the time to the first token."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def large_imports() -> Iterator[None]:
    """They make many objects that live as long as the process, so the garbage collector skips those."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton would report each of its objects as leaked
        gc.enable()
