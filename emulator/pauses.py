"""Three ways in which a script stands still with no synchronize: it sleeps, waits for a thread, or polls.

Each is recorded as a call, so that the simulation knows what ends it.
"""

import multiprocessing.connection
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

from streamscope.emulator.gpu import gpu
from streamscope.emulator.queues import Mark
from streamscope.tracing.own_time import Function, own_time, timed
from streamscope.tracing.records import SLEEP, WAIT_FOR_THREAD, Call


class _Polling(threading.local):
    """The first `query()` that said no."""

    line = ""
    time = own_time = 0

    @property
    def goes_on(self) -> bool:
        return bool(self.line) and gpu.recorder.last_entry() <= self.time


_polling = _Polling()


def install() -> None:
    vars(time).update(sleep=_sleeping(time.sleep))
    # Queues, events and futures all wait in one of these.
    waits = (threading.Condition, "wait"), (threading.Thread, "join"), (multiprocessing.connection, "wait")
    for holder, name in waits:
        setattr(holder, name, _waiting(getattr(holder, name)))


def _recorded(name: str) -> AbstractContextManager[None]:
    """Only in a thread that uses the device. Libraries have others that do nothing but wait."""
    is_shown = gpu.recorder.last_entry() and not gpu.is_forked and not _polling.goes_on
    return gpu.recorder.plain_span(Call(name, kind="api")) if is_shown else nullcontext()


def _sleeping(sleep: Function) -> Function:
    def counted(seconds: float) -> None:
        with _recorded(SLEEP):
            sleep(seconds)
            own_time.total += int(seconds * 1e9)  # what was asked for, since a busy machine oversleeps

    @wraps(sleep)
    def call(seconds: float, /) -> None:
        timed(counted, is_own=False)(seconds) if own_time.is_running else sleep(seconds)

    return call


def _waiting(wait: Function) -> Function:
    def counted(*args: Any, **kwargs: Any) -> Any:
        with _recorded(WAIT_FOR_THREAD):
            began = gpu.recorder.now()
            result = wait(*args, **kwargs)
            # If a thread that we follow did anything meanwhile, the simulation goes by that one's time.
            if gpu.recorder.last_entry_of_all <= began:
                own_time.total += gpu.recorder.now() - began
            return result

    @wraps(wait)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (timed(counted, is_own=False) if own_time.is_running else wait)(*args, **kwargs)

    return call


def query(name: str, mark: Mark) -> bool:
    """One line that asks again and again, with no launch between, is a wait from its first question on."""
    is_own = own_time.set_running(False)
    try:
        is_reached, (line, library) = gpu.is_reached(mark), gpu.recorder.lines.locate()
        if not (_polling.goes_on and _polling.line == line + library):
            _polling.line, _polling.time = line + library, gpu.recorder.now()
            _polling.own_time = own_time.total
        elif is_reached:
            call = Call(f"a loop around {name}", None, (mark.place,), "wait", line, library=library)
            gpu.recorder.add_past_call(call, _polling.time, _polling.own_time)
        _polling.line = "" if is_reached else _polling.line
        return is_reached
    finally:
        own_time.set_running(is_own)
