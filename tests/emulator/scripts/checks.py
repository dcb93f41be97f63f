"""For the scripts beside it. They pass unchanged on a GPU, and under `streamscope run` without one."""

import re
import warnings
from contextlib import contextmanager

import torch


@contextmanager
def raises(kind, message):
    try:
        yield
    except kind as error:
        assert re.search(message, str(error)), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def keep_busy():
    """For about two seconds: far longer than the few calls that must return meanwhile."""
    torch.cuda._sleep(3_000_000_000)


def waits(function):
    """Whether torch notices that it synchronizes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        function()
        torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing CUDA operation" in str(each.message) for each in caught)
