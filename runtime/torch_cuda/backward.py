"""On a GPU, autograd runs each backward operation on the stream of its forward one, in order."""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch

from streamscope.runtime.torch_cuda.gpu import gpu

_MOST_SWITCHES = 100_000
_NO_NUMBER = 2**64 - 1  # of a node that adds a gradient to a parameter


class _State(threading.local):
    def __init__(self) -> None:
        # Autograd numbers its nodes as it makes them. Each entry is a number, and the stream from there on.
        self.switches: list[tuple[int, Any]] = [(0, None)]
        self.is_running = False
        self.node: int | None = None


_state = _State()


def note_switch(stream: Any) -> None:
    if not _state.is_running:
        number, switches = torch._C._autograd._get_sequence_nr(), _state.switches
        switches[bisect_right(switches, number - 1, key=itemgetter(0)) :] = [(number, stream)]
        del switches[:-_MOST_SWITCHES]


@contextmanager
def running() -> Iterator[None]:
    """When it ends, the caller's stream has waited for all of the backward pass."""
    caller, was_running, _state.is_running = gpu.thread.stream, _state.is_running, True
    try:
        yield
        _go_on(caller)
    finally:
        gpu.thread.stream, _state.is_running, _state.node = caller, was_running, None


def is_running() -> bool:
    return _state.is_running


def follow_forward_stream() -> None:
    if _state.is_running and (node := torch._C._current_autograd_node()) is not None:
        number = node._sequence_nr()
        if number not in (_NO_NUMBER, _state.node):
            _state.node = number
            _go_on(_state.switches[max(0, bisect_right(_state.switches, number, key=itemgetter(0)) - 1)][1])


def _go_on(stream: Any) -> None:
    before, gpu.thread.stream = gpu.current, stream
    if gpu.current is not before:
        gpu.make_wait(gpu.current, gpu.record(before))
