"""Turns what the host and the streams do into records, while staying out of the run's way.

The host only appends timestamps to queues. A collector thread does the rest, when the host is blocked
in a wait and has no use for the GIL. Nothing here ever waits for a device.

A GPU can make a token in less time than it takes to read the times of its kernels. So during a burst the
reading is left to the hold that follows, and otherwise only some tokens are timed kernel by kernel.
"""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import sub
from pathlib import Path
from time import perf_counter_ns, thread_time_ns
from types import FrameType
from typing import Any, Self, TypeVar

from streamscope.tracing import records
from streamscope.tracing.host_loop import Source, source_around
from streamscope.tracing.records import Call, CallKind, OpInfo, Place, Record, StreamOpened
from streamscope.tracing.tracer import Deferred, StreamLog, Times, Tracer

T = TypeVar("T")
Sink = Callable[[list[Record]], None]
Lane = deque[tuple[int, Call | None, int]]  # one thread's calls, with the fields of `records.Calls`

# A long wait, or a host that never waits, is reported at least this often.
_REPORT_EVERY_S = 0.05
_LONGEST_QUIET_BURST_NS = 500_000_000  # tokens as slow as that are reported as they come
_TOKENS_TIMED_AT_FIRST = 2  # after each prompt, so that even a short answer has some
# The host reports for itself if it gets this far ahead: a device keeps only so many timestamps.
_MAX_UNREPORTED_OPS = 16384


class Recorder(Tracer):
    """Hands records to `sink` while it is entered. With `follows_caller`, it finds the host's loop itself.

    Of every `time_every` tokens, one is timed kernel by kernel.
    """

    is_recording = True

    def __init__(self, sink: Sink, *, follows_caller: bool = False, time_every: int = 1) -> None:
        self._sink, self._follows_caller, self._time_every = sink, follows_caller, time_every
        self._n_since_prompt = self._burst_began = 0
        # On Linux this is the monotonic clock, which the devices read. On Windows, that one is too coarse.
        self._epoch = perf_counter_ns()  # what it reads when the run's clock reads 0
        self._held_at: int | None = None
        self.last_call = 0  # when it ended

        # Filled by the host, and drained by the collector.
        self._records: deque[Record | Deferred] = deque()
        self._calls = Lane()
        self._threads = [self._calls]  # the calls of each thread that is followed
        self._new_ops: deque[OpInfo] = deque()
        self._logs: list[StreamLog] = []

        self._host_loop: Source | None = None
        self._depth = self._n_streams = self._n_unreported = 0
        self._op_indices: dict[OpInfo, int] = {}
        self._n_unfinished: dict[int, int] = defaultdict(int)
        self._early_times: dict[int, Times] = {}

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

    # The host's side

    def now(self) -> int:
        return (self._held_at or perf_counter_ns()) - self._epoch

    def emit(self, record: Record | Deferred) -> None:
        self._records.append(record)

    @contextmanager
    def span(
        self, name: str, kind: CallKind = "other", awaited: tuple[Place, ...] = (), *, is_brief: bool = False
    ) -> Iterator[None]:
        call = Call(name, None if self._depth or kind == "drain" else self._current_line(), awaited, kind)
        self._depth += 1
        self._calls.append((self.now(), call, 0))
        if awaited and not is_brief and not self._is_quiet():
            self._host_is_waiting.set()
        try:
            yield
        finally:
            self.last_call = self.now()
            self._calls.append((self.last_call, None, 0))
            self._depth -= 1

    def open_thread(self, name: str) -> Callable[[str | None], None]:
        lane, latest, is_inside = Lane(), 0, False
        for each in [name] if self._threads[1:] else ["host", name]:
            self.emit(records.ThreadOpened(each))
        self._threads.append(lane)

        def mark(doing: str | None) -> None:
            nonlocal latest, is_inside
            if is_inside or (doing and not self._held_at):
                latest = max(latest, self.now())  # the host may be stopping or starting the clock just now
                lane.append((latest, Call(doing, kind="work") if doing else None, 0))
                is_inside = bool(doing)

        return mark

    @contextmanager
    def holding(self) -> Iterator[None]:
        self._held_at = perf_counter_ns()
        self.emit(records.Held(self.now()))
        self.flush()
        try:
            yield
        finally:
            with self._flushing:
                duration = perf_counter_ns() - self._held_at
                self._epoch, self._held_at = self._epoch + duration, None
            self.emit(records.Resumed(duration))
            self._burst_began = self.now()

    def follow(self, host_loop: Callable[..., object]) -> None:
        code = host_loop.__code__
        self._show(source_around(code.co_filename, max(line or 0 for *_, line in code.co_lines())))

    def begin_pass(
        self,
        position: int,
        n_tokens: int,
        sequences: Sequence[records.SequencePart] = (),
        *,
        needs_each_kernel: bool = False,
    ) -> None:
        self._n_since_prompt = n = self._n_since_prompt + 1 if n_tokens == max(1, len(sequences)) else 0
        is_chosen = n <= _TOKENS_TIMED_AT_FIRST or n % self._time_every == 0
        self.times_each_kernel = is_chosen or needs_each_kernel or self.is_in_burst
        self.emit(records.Pass(self.now(), position, n_tokens, self.times_each_kernel, [*sequences]))

    def index_of(self, info: OpInfo) -> int:
        if info not in self._op_indices:
            self._op_indices[info] = len(self._op_indices)
            self._new_ops.append(info)
        return self._op_indices[info]

    def open_stream(self, opened: StreamOpened, read_times: Callable[[], Times]) -> StreamLog:
        self.emit(opened)
        self._logs.append(StreamLog(self._n_streams, read_times))
        self._n_streams += 1
        return self._logs[-1]

    def launched(self, log: StreamLog, ops: Sequence[int], clock: list[int]) -> None:
        log.launches.append((ops, clock))
        self._n_unreported += len(ops)
        if self._n_unreported > _MAX_UNREPORTED_OPS:
            self.flush()

    def close_stream(self, log: StreamLog) -> None:
        self.flush()
        self._logs = [each for each in self._logs if each is not log]

    def _show(self, loop: Source) -> None:
        if loop != self._host_loop:
            self._host_loop, file = loop, Path(loop.filename).name
            self.emit(records.HostLoop(self.now(), loop.lines, loop.name, file, loop.first_line))

    def _current_line(self) -> int | None:
        line = self._host_loop.line_in(_callers()) if self._host_loop else None
        if line is None and self._follows_caller:
            for frame in _callers():
                if not frame.f_globals.get("__name__", "").startswith(("streamscope.", "contextlib")):
                    self._show(loop := source_around(frame.f_code.co_filename, frame.f_lineno))
                    return loop.line_in(_callers())
        return line

    def _is_quiet(self) -> bool:
        is_running = self.is_in_burst and not self._held_at
        return is_running and self.now() - self._burst_began < _LONGEST_QUIET_BURST_NS

    # The collector's side

    def _collect(self) -> None:
        try:
            while not self._is_closing:
                self._host_is_waiting.wait(_REPORT_EVERY_S)
                self._host_is_waiting.clear()
                if not self._is_quiet():
                    self.flush()
        except Exception as error:
            self._collector_error = error

    def flush(self) -> None:
        """Report everything that has happened so far."""
        with self._flushing:
            horizon, processor_time = records.Horizon(self.now()), thread_time_ns()
            self._n_unreported = 0
            # Calls and operations refer to other records. If they are taken first, those are sure to be here.
            threads = list(map(_take_all, self._threads))
            operations = [record for log in self._logs for record in self._read(log)]
            batch = [record() if callable(record) else record for record in _take_all(self._records)]
            if new_ops := _take_all(self._new_ops):
                batch.append(records.OpTable(new_ops))
            batch += operations
            for thread, entries in enumerate(threads):
                if entries:
                    times, calls, own = map(list[Any], zip(*entries, strict=True))
                    batch.append(records.Calls(times, calls, thread, own if any(own) else []))
            is_under_way = self._depth or any(self._n_unfinished.values())
            if batch or (is_under_way and not self._held_at):
                self._sink([*batch, horizon])
            if operations and not self._held_at:  # meanwhile the host could not have the GIL
                end = horizon.time + thread_time_ns() - processor_time
                self.emit(records.Collected(horizon.time, min(end, self.now())))  # Windows rounds it up

    def _read(self, log: StreamLog) -> Iterator[Record]:
        early, new = self._early_times.pop(log.number, Times([])), log.read_times()
        times = early.starts_and_ends + new.starts_and_ends
        error = max(early.clock_error, new.clock_error)
        amounts = [*early.bytes_and_flops, *new.bytes_and_flops]

        ops: list[int] = []
        enqueued: list[int] = []
        costs: list[int] = []
        for launched, clock in _take_all(log.launches):
            rest_of_graph = len(launched) - (len(clock) - 1)  # a graph is one launch of many operations
            ops += launched
            enqueued += clock[:-1] + clock[:1] * rest_of_graph
            costs += [*map(sub, clock[1:], clock), *[0] * rest_of_graph]
        if ops:
            yield records.Enqueued(log.number, ops, self._on_run_clock(enqueued), costs)

        # An operation can finish before its launch has returned. Its times then wait for the next report.
        n_known = self._n_unfinished[log.number] + len(ops)
        n_finished = min(len(times) // 2, n_known)
        self._n_unfinished[log.number] = n_known - n_finished
        if times[2 * n_finished :]:
            self._early_times[log.number] = Times(times[2 * n_finished :], error, amounts[2 * n_finished :])
        if n_finished:
            times, amounts = self._on_run_clock(times[: 2 * n_finished]), amounts[: 2 * n_finished]
            yield records.Finished(log.number, times, error, amounts[::2], amounts[1::2])

    def _on_run_clock(self, times: list[int]) -> list[int]:
        epoch = self._epoch
        return [time - epoch for time in times]


def _callers() -> Iterator[FrameType]:
    """From the innermost, and only as far as they are asked for."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _take_all(queue: deque[T]) -> list[T]:
    """Safe while another thread appends."""
    return [queue.popleft() for _ in range(len(queue))]
