"""The time that a script would take on a GPU's host too: all but our emulation, and waiting for the device.

It is the thread's processor time, which stands still while another thread has the GIL or another program has
the core. It also stands still in a sleep, so `emulator/pauses.py` adds the time of those.
"""

import threading
from collections.abc import Callable
from functools import wraps
from statistics import median_low
from time import perf_counter_ns, thread_time_ns
from typing import Any

Function = Callable[..., Any]

# On Windows a thread's time moves in ticks of 16 ms, which is longer than most steps on a GPU.
_clock = thread_time_ns if len({thread_time_ns() for _ in range(200)}) > 3 else perf_counter_ns


class OwnTime(threading.local):
    """A stopwatch for each thread. It runs while the thread is in the script's code."""

    overhead = 0  # on the way into our code and back, which passes before the stopwatch can be stopped

    def __init__(self) -> None:
        self.is_running, self._since, self.total = True, _clock(), 0

    def set_running(self, runs: bool) -> bool:
        """Returns whether it ran before."""
        if runs == self.is_running:
            return runs
        self.is_running = runs
        if runs:
            self._since = _clock()
        else:
            self.total += max(0, _clock() - self._since - self.overhead)
        return not runs

    def note_freeing(self, _: object) -> None:
        """Freeing a tensor runs our code too. An estimate saves two slow readings of the clock."""
        self._since += 2 * self.overhead

    def take(self) -> int:
        """The time since the last call of this."""
        if self.is_running:
            self.set_running(self.set_running(False))
        total, self.total = self.total, 0
        return total


own_time = OwnTime()


def calibrate(do_nothing: Callable[[], object]) -> None:
    """From a call that goes through our code, and takes no time without it."""
    times = []
    for _ in range(200):
        own_time.total = 0
        do_nothing()
        times.append(own_time.total)
    OwnTime.overhead = 2 * median_low(times)  # in a script, the caches are colder than in this loop


def timed(function: Function, *, is_own: bool) -> Function:
    """The stopwatch runs inside this function, or stands still."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        before = own_time.set_running(is_own)
        try:
            return function(*args, **kwargs)
        finally:
            own_time.set_running(before)

    return call
