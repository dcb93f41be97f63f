"""One stream's queue: a ring of the `cpu` device, whose commands can also call back into Python."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any

import torch

from streamscope.emulator.races import Access, Clock, History, new_order_number
from streamscope.runtime.cpu.backend import CpuBackend
from streamscope.runtime.cpu.native import Command, Commands
from streamscope.tracing.records import OpInfo, Place, StreamOpened
from streamscope.tracing.tracer import Times, Tracer

_Program = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_FAILED = ctypes.create_string_buffer(b"an exception")
_MOST_HELD_BYTES = 256 << 20
_worker = threading.local()


@dataclass(slots=True, eq=False)
class Work:
    """One operation: a function for the worker to call, or else a compiled kernel."""

    info: OpInfo
    accesses: Sequence[Access] = ()
    function: Callable[[], object] | None = None
    kernel: Commands | None = None
    keep_alive: object = None
    before_launch: Callable[[], object] | None = None  # in a graph, before each replay
    when_done: Callable[[], Sequence[Access]] | None = None  # gives the accesses that only running shows
    shown: list[Sequence[Access]] = field(default_factory=list)  # those of each run, until it is checked
    n_held_bytes: int = 0  # beside the script's own tensors, until it has run and is checked
    line: str = ""
    is_in_graph: bool = False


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
    def __init__(
        self, name: str, backend: CpuBackend, tracer: Tracer, before_report: Callable[[], None]
    ) -> None:
        def read_times() -> Times:
            before_report()
            return backend.read_times()

        self.name, self.backend = name, backend
        log = tracer.open_stream(StreamOpened(name.removeprefix("the ").removesuffix(" stream")), read_times)
        assert log
        self.log = log
        self.order = Order()
        self.host_clock: Clock = {}  # the last that a launch passed on
        self.n_released = self.last_launch = 0
        self.in_flight: deque[Work] = deque()
        self.timed: deque[Mark] = deque()
        self.freed: deque[tuple[int, History]] = deque(maxlen=16)  # its last tensors, with their bytes
        self.error: BaseException | None = None
        self._kept: deque[tuple[int, object]] = deque()  # each until that many operations have run
        self._held: deque[tuple[int, int]] = deque()  # likewise, and the bytes
        self._n_held_bytes = 0
        self._functions: deque[Callable[[], object]] = deque()
        self._call_next = Command.of(_Program(self._run_next), (ctypes.c_char * 1)())

    def mark(self) -> Mark:
        return Mark(self, self.order.n_ops, self.order.clock_at_end(), time=monotonic_ns())

    def push(self, work: Work) -> None:
        if work.before_launch:
            work.before_launch()
        self.in_flight.append(work)
        if work.function:
            self._functions.append(work.function)
            self.backend.launch(self._call_next)
        elif work.kernel:
            self.backend.launch(work.kernel)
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

    def _run_next(self, *_: object) -> int | None:
        """On a worker's thread. That has none of our modes, so torch does the plain CPU operation."""
        if not vars(_worker):
            # Never released, or Python would make and free a state for this thread at every operation.
            _worker.state = ctypes.pythonapi.PyGILState_Ensure()
        try:
            with torch._C._InferenceMode(True):
                self._functions.popleft()()
        except BaseException as error:
            self.error = error
            return ctypes.addressof(_FAILED)
        return None

    def release(self) -> None:
        """Let go of what has run. A faulty operation stays, to be named."""
        n_finished, fault = self.backend.n_finished(), self.backend.fault()
        while self.timed and (mark := self.timed[0]).n_ops <= n_finished:
            if mark.n_ops > self.n_released:
                mark.time = max(mark.time, self.backend.times_of(mark.n_ops - 1, 1)[1])
            self.timed.popleft()
        while self._kept and self._kept[0][0] <= n_finished:
            self._kept.popleft()
        while self.n_released < (min(n_finished, fault[1]) if fault else n_finished):
            if (work := self.in_flight.popleft()).when_done:
                work.shown.append(work.when_done())
            if not work.is_in_graph:
                work.keep_alive = work.when_done = None
            self.n_released += 1
