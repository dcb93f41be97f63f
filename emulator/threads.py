"""Each thread of the host has its own clock: a wait in one thread says nothing to another.

Python's locks pass clocks on, as events do between streams. Its queues, events and futures are made of them.
"""

import _thread
import queue
import threading
from typing import Any

from streamscope.emulator.races import Clock, joined, new_order_number

_plain_start, _plain_join = threading.Thread.start, threading.Thread.join
_plain_is_alive = threading.Thread.is_alive
_ended: dict[int, int] = {}  # threads that used pinned memory, with their counts


class HostThread:
    def __init__(self, clock: Clock) -> None:
        """It takes the place of a thread that it is ordered after, or clocks would grow with each thread."""
        self.clock = clock
        for number, n_turns in list(_ended.items()):
            if clock.get(number, 0) >= n_turns and _ended.pop(number, 0) > 0:
                self.number = number
                return
        self.number = new_order_number()

    def learn(self, clock: Clock) -> None:
        if clock and clock is not self.clock:
            self.clock = joined(self.clock, clock)

    def take_turn(self) -> int:
        """It is about to use pinned memory, and counts that as a stream counts its operations."""
        self.learn({self.number: self.clock.get(self.number, 0) + 1})
        return self.clock[self.number]


class _Current(threading.local):
    def __init__(self) -> None:
        self.thread = HostThread({})


current = _Current()


class _PassesClocks:
    _clock: Clock = {}  # noqa: RUF012 (a clock is never changed)

    def _give(self) -> None:
        if (clock := current.thread.clock) is not self._clock:
            self._clock = joined(self._clock, clock)

    def _take(self, result: Any) -> Any:
        if result is not False:
            current.thread.learn(self._clock)
        return result


class Lock(_PassesClocks):
    _make: Any = _thread.allocate_lock

    def __init__(self) -> None:
        self._plain = self._make()

    def acquire(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self._take(self._plain.acquire(*args, **kwargs)))

    def release(self) -> None:
        self._give()
        self._plain.release()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)


class RLock(Lock):
    """`Condition.wait` lets go of it with these two."""

    _make = _thread.RLock

    def _release_save(self) -> Any:
        self._give()
        return self._plain._release_save()

    def _acquire_restore(self, state: Any) -> None:
        self._take(self._plain._acquire_restore(state))


class SimpleQueue(queue.SimpleQueue[Any], _PassesClocks):
    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        self._give()
        super().put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._take([super().get(block, timeout)])[0]

    put_nowait = put

    def get_nowait(self) -> Any:
        return self.get(block=False)


class ThreadMethods:
    """Each of these replaces the one of `threading.Thread`."""

    def start(self: Any) -> None:
        vars(self).setdefault("_streamscope", HostThread(current.thread.clock))
        _plain_start(self)

    def join(self: Any, timeout: float | None = None) -> None:
        _plain_join(self, timeout)
        self.is_alive()

    def is_alive(self: Any) -> bool:
        if not (is_alive := _plain_is_alive(self)) and "_streamscope" in vars(self):
            ended = self._streamscope
            current.thread.learn(ended.clock)
            if n_turns := ended.clock.get(ended.number):
                _ended[ended.number], ended.number = n_turns, -1
        return is_alive


def begin(thread: Any) -> None:
    """The first thing that a new thread does."""
    current.thread = vars(thread).get("_streamscope", current.thread)
