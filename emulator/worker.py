"""All that a stream is: a list of functions, and a thread that calls them in order while the host goes on.

To launch is to add to the list. To synchronize is to sleep until enough of it has run. An event is a count.
"""

import _thread
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter_ns
from typing import NamedTuple

import torch

from streamscope.common.host_limits import IS_LINUX

CAPACITY = 1024  # about what CUDA queues before a launch blocks
_BRIEFLY_S = 0.1  # on Windows, ctrl+c does not end a wait for a lock


class Failure(NamedTuple):
    number: int  # of the operation, from 0
    error: BaseException


class Worker:
    """Its thread and lock come from `_thread`, since those of `threading` are the script's (`threads.py`)."""

    def __init__(self) -> None:
        self.n_queued = self.n_finished = 0
        self.times: deque[tuple[int, int]] = deque()  # the start and the end of each operation that ran
        self.failure: Failure | None = None
        self._functions: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._progress = threading.Condition(_thread.RLock())
        self._awaited: set[int] = set()  # the counts at which somebody wants to be woken
        _thread.start_new_thread(self._work, ())

    # The host's side

    def put(self, function: Callable[[], object]) -> None:
        """Returns at once, unless the queue is full."""
        self.wait_for(self.n_queued + 1 - CAPACITY)
        self.n_queued += 1
        self._functions.put(function)

    def wait_for(self, n_ops: int) -> None:
        while self.n_finished < n_ops:
            with self._progress:
                self._awaited.add(n_ops)
                self._progress.wait_for(lambda: self.n_finished >= n_ops, _BRIEFLY_S)
                self._awaited.discard(n_ops)

    # The device's side

    def wait_as_event(self, n_ops: int) -> None:
        """Another stream's worker runs this as one of its operations. That is `cudaStreamWaitEvent`."""
        self.wait_for(n_ops)
        if self.failure and self.failure.number < n_ops:
            raise RuntimeError("what this stream waited for has failed")

    def _work(self) -> None:
        """This thread has none of our modes, so torch does the plain CPU operation."""
        if IS_LINUX:  # a GPU takes no core from the host, and a batch thread never pushes it off its own
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        with torch._C._InferenceMode(True):
            while True:
                self._run(self._functions.get())  # its tensors are let go before it counts as finished
                self.n_finished += 1
                if self.n_finished in self._awaited:
                    with self._progress:
                        self._progress.notify_all()

    def _run(self, function: Callable[[], object]) -> None:
        if self.failure:  # the stream is dead, as a CUDA context is after a fault
            return
        start = perf_counter_ns()
        try:
            function()
        except BaseException as error:
            self.failure = Failure(self.n_finished, error)
        self.times.append((start, perf_counter_ns()))
