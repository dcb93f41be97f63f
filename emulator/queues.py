"""What we keep about one stream: its operations, its clock, and the memory that they need."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

from streamscope.emulator.races import Access, Clock, History, new_order_number
from streamscope.emulator.worker import Worker
from streamscope.tracing.records import OpInfo, Place, StreamOpened
from streamscope.tracing.tracer import Times, Tracer

_MOST_HELD_BYTES = 256 << 20


@dataclass(slots=True, eq=False)
class Work:
    """One operation: a function for the worker to call, and what we know about it."""

    info: OpInfo
    accesses: Sequence[Access] = ()
    function: Callable[[], object] | None = None
    keep_alive: object = None
    before_launch: Callable[[], object] | None = None  # in a graph, before each replay
    when_done: Callable[[], Sequence[Access]] | None = None  # gives the accesses that only running shows
    shown: list[Sequence[Access]] = field(default_factory=list)  # those of each run, until it is checked
    n_held_bytes: int = 0  # beside the script's own tensors, until it has run and is checked
    line: str = ""
    is_in_graph: bool = False
    amounts: Sequence[int] = (0, 0)  # its bytes and FLOP, beyond those in `info`


@dataclass(slots=True)
class Order:
    """A stream as the race checker sees it. While it is captured, a stream has a second one."""

    number: int = field(default_factory=new_order_number)
    n_ops: int = 0
    clock: Clock = field(default_factory=dict)

    def clock_at_end(self) -> Clock:
        return self.clock | {self.number: self.n_ops}


@dataclass(slots=True, eq=False)
class Mark:
    """A place in a queue, which is all that an event is."""

    queue: "Queue"
    n_ops: int
    clock: Clock
    capture: Any = None
    time: int = 0  # when it was made; and if it is timed, when the queue reached it

    @property
    def place(self) -> Place:
        return Place(self.queue.log.number, self.n_ops)


class Queue:
    def __init__(self, name: str, tracer: Tracer, before_report: Callable[[], None]) -> None:
        def read_times() -> Times:
            before_report()
            ops = [self._unreported.popleft() for _ in range(len(self._unreported))]
            return Times([n for op in ops for n in op[:2]], 0, [n for op in ops for n in op[2:]])

        self.name, self.worker = name, Worker()
        self._unreported: deque[tuple[int, ...]] = deque()  # start, end, bytes and FLOP
        log = tracer.open_stream(StreamOpened(name.removeprefix("the ").removesuffix(" stream")), read_times)
        assert log
        self.log = log
        self.order = Order()
        self.host_clock: Clock = {}  # the last that a launch passed on
        self.n_released = self.last_launch = self._last_end = 0
        self.in_flight: deque[Work] = deque()
        self.timed: deque[Mark] = deque()
        self.freed: deque[tuple[int, History]] = deque(maxlen=16)  # its last tensors, with their bytes
        self._kept: deque[tuple[int, object]] = deque()  # each until that many operations have run
        self._held: deque[tuple[int, int]] = deque()  # likewise, and the bytes
        self._n_held_bytes = 0

    def mark(self) -> Mark:
        return Mark(self, self.order.n_ops, self.order.clock_at_end(), time=perf_counter_ns())

    def push(self, work: Work) -> None:
        if work.before_launch:
            work.before_launch()
        assert work.function
        self.in_flight.append(work)
        self.worker.put(work.function)
        if not work.is_in_graph:  # so that its tensors are freed as soon as it has run
            work.function = work.before_launch = None
        self.order.n_ops += 1
        if work.n_held_bytes:
            self.note_held(self.order.n_ops, work.n_held_bytes)

    def keep_until_done(self, memory: object) -> None:
        self._kept.append((self.order.n_ops, memory))

    def note_held(self, n_ops: int, n_bytes: int) -> None:
        """Memory that is alive only because that operation needs it."""
        self._held.append((n_ops, n_bytes))
        self._n_held_bytes += n_bytes

    def n_to_finish_for_memory(self) -> int:
        """How many operations must have run, for the rest to hold little enough."""
        n_ops = 0
        while self._held and (self._n_held_bytes > _MOST_HELD_BYTES or self._held[0][0] <= self.n_released):
            holder, n_bytes = self._held.popleft()
            n_ops, self._n_held_bytes = max(n_ops, holder), self._n_held_bytes - n_bytes
        return n_ops

    def release(self) -> None:
        """Let go of what has run. A faulty operation stays, to be named."""
        for _ in range(len(self.worker.times)):
            self._time_marks()
            start, self._last_end = self.worker.times.popleft()
            if self.worker.failure and self.worker.failure.number == self.n_released:
                self._unreported.append((start, self._last_end, 0, 0))
                break
            if (work := self.in_flight.popleft()).when_done:
                work.shown.append(work.when_done())
            self._unreported.append((start, self._last_end, *work.amounts))
            if not work.is_in_graph:
                work.keep_alive = work.when_done = None
            self.n_released += 1
        self._time_marks()
        while self._kept and self._kept[0][0] <= self.n_released:
            self._kept.popleft()

    def _time_marks(self) -> None:
        while self.timed and self.timed[0].n_ops <= self.n_released:
            mark = self.timed.popleft()
            mark.time = max(mark.time, self._last_end)
