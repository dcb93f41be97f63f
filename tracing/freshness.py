"""Records whether each read of a host buffer was fresh or stale. It queries events, and never waits."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from streamscope.tracing.records import Read
from streamscope.tracing.tracer import Tracer


class _Event(Protocol):
    def query(self) -> bool: ...


class _Copy(NamedTuple):
    position: int  # of the token that these results lead to
    before: _Event
    after: _Event


class FreshnessLog:
    """Follows the copies into one buffer, and the reads of it."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._pending: deque[_Copy] = deque()  # copies that no read has yet found finished
        self._position_held: int | None = None

    @contextmanager
    def copying(self, record_event: Callable[[], _Event], position: int) -> Iterator[None]:
        before = record_event()
        yield
        self._pending.append(_Copy(position, before, record_event()))

    @contextmanager
    def reading(self) -> Iterator[None]:
        while self._pending and self._pending[0].after.query():
            self._position_held = self._pending.popleft().position
        time, held = self._tracer.now(), self._position_held
        yield
        if not self._pending:
            self._tracer.emit(Read(time, "fresh", held))
        elif self._pending[0].before.query():  # it had not finished before the read, and had begun by its end
            self._tracer.emit(Read(time, "torn", self._pending[0].position))
        else:
            self._tracer.emit(Read(time, "empty" if held is None else "stale", held))
