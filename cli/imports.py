"""Importing torch and Triton is most of the time to the first token."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def large_imports() -> Iterator[None]:
    """They make many objects that live as long as the process, so the garbage collector skips torch's."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        importlib.import_module("torch")
        # Never Triton's: what is frozen is not freed at exit, and Triton would report each object as leaked.
        if "triton" not in sys.modules:
            gc.freeze()
        yield
    finally:
        gc.enable()
