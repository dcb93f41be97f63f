"""The time that a script would take on a GPU's host too: all but our emulation, and waiting for the device.

It is the thread's processor time, which stands still while another thread has the GIL or another program has
the core. It also stands still in a sleep, so sleeps and waits for other threads are added.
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
_last_taken = 0  # when any thread last made a call that is recorded


class OwnTime(threading.local):
    """A stopwatch for each thread. It runs while the thread is in the script's code."""

    overhead = 0  # on the way into our code and back, which passes before the stopwatch can be stopped

    def __init__(self) -> None:
        self.is_running, self._since, self.total = True, _clock(), 0
        self.before_polling: int | None = None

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
        global _last_taken
        if self.is_running:
            self.set_running(self.set_running(False))
        total, self.total, self.before_polling = self.total, 0, None
        _last_taken = perf_counter_ns()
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


def sleeping(sleep: Function) -> Function:
    """The time that was asked for counts. A busy machine oversleeps."""

    @wraps(sleep)
    def call(seconds: float, /) -> None:
        timed(sleep, is_own=False)(seconds)
        own_time.total += int(seconds * 1e9)

    return call


def waiting(wait: Function) -> Function:
    """For a thread or a process. If a thread used the device meanwhile, the wait may have been for that."""

    @wraps(wait)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_own, began = own_time.set_running(False), perf_counter_ns()
        try:
            return wait(*args, **kwargs)
        finally:
            if is_own and _last_taken < began:
                own_time.total += perf_counter_ns() - began
            own_time.set_running(is_own)

    return call


def polling(query: Function) -> Function:
    """A loop that only asks whether the device is done is left out. It lasts as long as our kernels."""

    def call(*args: Any) -> Any:
        if own_time.before_polling is not None:
            own_time.total = own_time.before_polling
        own_time.before_polling = None if (is_done := query(*args)) else own_time.total
        return is_done

    return timed(call, is_own=False)
