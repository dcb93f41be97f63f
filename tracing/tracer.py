"""Turns what the host and the streams do into records, while staying out of the run's way.

The host only appends timestamps to queues. A collector thread does the rest, when the host is blocked
in a wait and has no use for the GIL. Nothing here ever waits for a device.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import monotonic_ns
from types import CodeType, FrameType
from typing import NamedTuple, Self, TypeVar

from streamscope.tracing.records import (
    Enqueued,
    Finished,
    Horizon,
    OpInfo,
    OpTable,
    Record,
    SpanBegin,
    SpanEnd,
)

T = TypeVar("T")
Sink = Callable[[list[Record]], None]
Deferred = Callable[[], Record]  # a record that takes work, which the collector does

# A long wait, or a launch that blocks, is reported at least this often.
_REPORT_EVERY_S = 0.05
# The host reports for itself if it gets this far ahead: a device keeps only so many timestamps.
_MAX_UNREPORTED_OPS = 16384


class Times(NamedTuple):
    """When the operations that have finished since the last reading ran."""

    starts: list[int]
    ends: list[int]
    clock_error: int = 0


class StreamLog:
    """What the host has put on one stream and the collector has not yet reported."""

    def __init__(self, read_times: Callable[[], Times], flush: Callable[[], None]) -> None:
        self.read_times = read_times
        self.entries: deque[tuple[OpInfo, int]] = deque()  # each with the time of its enqueue
        self.unfinished = 0
        self._flush = flush

    def make_room(self) -> None:
        if len(self.entries) > _MAX_UNREPORTED_OPS:
            self._flush()


class Tracer:
    """What a device reports to. This one, the default, records nothing."""

    is_recording = False

    def add_stream(self, read_times: Callable[[], Times]) -> StreamLog | None:
        return None

    def span(self, name: str) -> AbstractContextManager[None]:
        """Marks a call on the host."""
        return nullcontext()

    def waiting(self, name: str) -> AbstractContextManager[None]:
        """Marks a call in which the host is blocked."""
        return nullcontext()

    def emit(self, record: Record | Deferred) -> None:
        pass


class Recorder(Tracer):
    """Hands records to `sink` while it is entered. Spans note their line in the code `host_loop`."""

    is_recording = True

    def __init__(self, sink: Sink, host_loop: CodeType | None = None) -> None:
        self._sink = sink
        self._host_loop = host_loop
        self._host_records: deque[Record | Deferred] = deque()
        self._logs: list[StreamLog] = []
        self._op_indices: dict[OpInfo, int] = {}
        self._flushing = threading.Lock()
        self._host_is_waiting = threading.Event()
        self._is_closing = False
        self._collector = threading.Thread(target=self._collect, name="collector", daemon=True)
        self._collector_error: Exception | None = None

    def __enter__(self) -> Self:
        self._collector.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._is_closing = True
        self._host_is_waiting.set()
        self._collector.join()
        if self._collector_error is None:
            self.flush()
        elif error_type is None:
            raise self._collector_error

    def add_stream(self, read_times: Callable[[], Times]) -> StreamLog:
        self._logs.append(StreamLog(read_times, self.flush))
        return self._logs[-1]

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        line = self._current_line()
        self._host_records.append(SpanBegin(monotonic_ns(), name, line))
        try:
            yield
        finally:
            self._host_records.append(SpanEnd(monotonic_ns()))

    @contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        with self.span(name):
            self._host_is_waiting.set()
            yield

    def emit(self, record: Record | Deferred) -> None:
        self._host_records.append(record)

    def flush(self) -> None:
        """Report everything that has happened so far."""
        with self._flushing:
            horizon = Horizon(monotonic_ns())
            records = [record for stream, log in enumerate(self._logs) for record in self._read(stream, log)]
            records += [record() if callable(record) else record for record in _drain(self._host_records)]
            if records or any(log.unfinished for log in self._logs):
                self._sink([*records, horizon])

    def _collect(self) -> None:
        try:
            while not self._is_closing:
                self._host_is_waiting.wait(_REPORT_EVERY_S)
                self._host_is_waiting.clear()
                self.flush()
        except Exception as error:
            self._collector_error = error

    def _read(self, stream: int, log: StreamLog) -> Iterator[Record]:
        times = log.read_times()  # first, so that no operation is reported finished before it is enqueued
        entries = _drain(log.entries)
        ops = [op for op, _ in entries]
        if new_ops := [op for op in dict.fromkeys(ops) if op not in self._op_indices]:
            self._op_indices.update({op: i for i, op in enumerate(new_ops, len(self._op_indices))})
            yield OpTable(new_ops)
        if ops:
            yield Enqueued(stream, [self._op_indices[op] for op in ops], [time for _, time in entries])
        if times.ends:
            yield Finished(stream, *times)
        log.unfinished += len(ops) - len(times.ends)

    def _current_line(self) -> int | None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not self._host_loop:
            frame = frame.f_back
        return frame.f_lineno - frame.f_code.co_firstlineno if frame else None


def _drain(queue: deque[T]) -> list[T]:
    """Safe while another thread appends."""
    return [queue.popleft() for _ in range(len(queue))]
