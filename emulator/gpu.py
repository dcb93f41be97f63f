"""The device as a whole: launches, waits, graphs and faults, and the clocks that they pass on."""

import atexit
import os
import platform
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from itertools import count
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch

from streamscope.common.host_limits import processor_name, usable_cores
from streamscope.emulator import settings, threads
from streamscope.emulator.checks import Checks
from streamscope.emulator.listener import Listener
from streamscope.emulator.queues import Mark, Order, Queue, Work
from streamscope.emulator.races import DEFAULT_STREAM, Clock, History, Turn, joined
from streamscope.emulator.worker import CAPACITY
from streamscope.runtime.errors import KernelFaultError
from streamscope.tracing.records import Call, CallKind, Dependency, Fault, OpInfo, Place, RunInfo
from streamscope.tracing.script_recorder import ScriptRecorder

_MOST_WORKERS = 8


def cuda_error(text: str) -> RuntimeError:
    return torch.AcceleratorError(f"CUDA error: {text}")


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not supported by `streamscope run` without a GPU")


@dataclass(eq=False)
class Capture:
    """What streams were given while a graph was captured. None of it has run."""

    orders: dict[Queue, Order]  # the stream that began it comes first
    nodes: list[tuple[Work, Turn]] = field(default_factory=list)
    number: int = field(default_factory=count(1).__next__)
    inputs: dict[History, str] = field(default_factory=dict)  # memory from before it, and a line that uses it
    freed: list[Callable[[], object]] = field(default_factory=list)  # each gives a result's pages back
    settings_seen: set[settings.Settings] = field(default_factory=set)
    is_invalid: bool = False
    was_replayed: bool = False


def _in_turn(*functions: Callable[[], object]) -> None:
    for function in functions:
        function()


class FunctionCall(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    read_as_numbers: set[int]  # the ids of tensors


class ThreadState(threading.local):
    stream: Any = None  # the current one, if it is not the default
    call: FunctionCall | None = None  # torch's function that the script is in
    call_name = ""  # if that is one of our own
    backward: Any = None  # the pass that is running
    is_printing = has_undecided = False


class Gpu(Checks):
    """There is one, `gpu`. Its streams open when they are first used."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = ThreadState()
        self.sync_debug_mode = 0
        self.captures: dict[Queue, Capture] = {}
        self.queues: list[Queue] = []
        self._launching, self._tidying = threading.RLock(), threading.RLock()
        self._fault: str | None = None
        self._is_blocking = False

    def start(self, recorder: ScriptRecorder, listener: Listener | None) -> None:
        self.recorder, self.listener = recorder, listener
        self.n_workers = min(usable_cores(), _MOST_WORKERS)  # for a Triton kernel's programs
        self.default_stream: Any = None
        if hasattr(os, "register_at_fork"):  # Windows has no fork
            os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))
        atexit.register(self._shut_down)

    def run_info(self, name: str) -> RunInfo:
        software = f"Python {platform.python_version()}, torch {torch.__version__}"
        today = date.today().isoformat()
        return RunInfo(name, "", "cpu", processor_name(), software, today, 0, None, "", [], "script")

    def open_queue(self, name: str = DEFAULT_STREAM) -> Queue:
        with self._launching:
            if not self.queues:  # a script may set this in its first lines
                self._is_blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
            self.queues.append(Queue(name, self.recorder, (lambda: None) if self.queues else self.tidy))
            return self.queues[-1]

    @property
    def stream(self) -> Any:
        """This thread's current one."""
        if self.thread.backward:
            self.thread.backward.follow_node()
        return self.thread.stream or self.default_stream

    @property
    def current(self) -> Queue:
        queue: Queue = self.stream.queue
        return queue

    @property
    def host_clock(self) -> Clock:
        return threads.current.thread.clock

    # Queueing

    def launch(self, name: str, prepare: Callable[[], Sequence[Work]], graph: Capture | None = None) -> None:
        """`prepare` does all that the host must do first, which counts as part of the launch."""
        self.check_usable()
        queue, (line, library) = self.current, self.recorder.lines.locate()
        time = self.recorder.enter(Call(name, kind="launch", source=line, library=library))
        began = perf_counter_ns()
        try:
            works = prepare()
            with self._launching:
                if capture := self.captures.get(queue):
                    self._add_to_graph(capture, queue, works, line, library, time)
                elif works:
                    self._push(queue, works, (name, line, time), library, began, graph)
                if self.listener:
                    self.listener.on_launch(name, works, time)
        finally:
            self.recorder.leave()
        if self._is_blocking and works and not capture:
            self.wait(name, [queue.mark()], "blocking launch")

    def _push(
        self,
        queue: Queue,
        works: Sequence[Work],
        call: tuple[str, str, int],
        library: str,
        began: int,
        graph: Capture | None,
    ) -> None:
        order, host = queue.order, self.host_clock
        n_to_finish = min(order.n_ops, order.n_ops + len(works) - CAPACITY)
        if n_to_finish > queue.worker.n_finished:
            # This wait passes on no clock: a program cannot count on the queue being full.
            with self.recorder.span("queue full", "queue full", (Place(queue.log.number, n_to_finish),)):
                queue.worker.wait_for(n_to_finish)
            began = perf_counter_ns()
        if (n_to_finish := queue.n_to_finish_for_memory()) > queue.n_released:
            queue.worker.wait_for(n_to_finish)  # a GPU would not, so this is listed as no wait
            self.tidy()
        if queue.host_clock is not host:
            order.clock, queue.host_clock = joined(order.clock, host), host
        for work in works:
            work.line = work.line or call[1]
            queue.push(work)
            own = Turn(*call, order.clock, order.number, order.n_ops, queue.name, library=library)
            self.check_work(queue, own, work, host)
        if graph:
            self.check_inputs(graph.inputs, own)
        if graph and not graph.was_replayed:
            graph.was_replayed = True
            for work, own in graph.nodes:
                self.check_work(None, own, work, {})
        self._report_launch(queue, [work.info for work in works], began)

    def _report_launch(self, queue: Queue, infos: list[OpInfo], began: int) -> None:
        queue.last_launch = max(began, queue.last_launch)  # another thread's may have begun later
        indices = list(map(self.recorder.index_of, infos))
        self.recorder.launched(queue.log, indices, [queue.last_launch, perf_counter_ns()])

    def _add_to_graph(
        self, capture: Capture, queue: Queue, works: Sequence[Work], line: str, library: str, time: int
    ) -> None:
        order, now = capture.orders[queue], settings.current()
        capture.settings_seen.add(now)
        for work in works:
            order.n_ops += 1
            assert work.function
            work.is_in_graph = True
            work.line, work.function = line, partial(settings.run_under, now, work.function)
            if capture.freed:
                work.function, capture.freed = partial(_in_turn, *capture.freed, work.function), []
            turn = Turn(work.info.title, line, time, order.clock, order.number, order.n_ops, queue.name)
            capture.nodes.append((work, turn._replace(graph=capture.number, library=library)))

    def record(self, queue: Queue, *, is_timed: bool = False) -> Mark:
        self.check_usable()
        with self._launching:
            if capture := self.captures.get(queue):
                return Mark(queue, 0, capture.orders[queue].clock_at_end(), capture)
            mark = queue.mark()
            mark.clock = joined(mark.clock, self.host_clock)  # another thread may wait for it
            if is_timed:
                queue.timed.append(mark)
            return mark

    def make_wait(self, queue: Queue, mark: Mark) -> None:
        """What follows on the stream is held back until the mark is reached. The host does not wait."""
        self.check_usable()
        with self._launching:
            capture = self.captures.get(queue)
            if mark.capture and capture in (None, mark.capture) and mark.capture in self.captures.values():
                # A stream that waits for a captured event joins the capture.
                self.captures[queue] = mark.capture
                order = mark.capture.orders.setdefault(queue, Order())
                order.clock = joined(order.clock, mark.clock)
            elif capture or mark.capture:
                raise self.broken_capture("dependency created on uncaptured work in another stream")
            elif mark.queue is not queue:
                with self.recorder.span("wait_event", "launch"):
                    began, wait = perf_counter_ns(), Work(OpInfo("wait", "wait for event"))
                    wait.function = partial(mark.queue.worker.wait_as_event, mark.n_ops)
                    queue.push(wait)
                    queue.order.clock = joined(queue.order.clock, mark.clock)
                    self._report_launch(queue, [wait.info], began)
                    self.recorder.emit(Dependency(queue.mark().place, mark.place))

    # Waiting

    def wait(self, name: str, marks: Sequence[Mark], kind: CallKind = "wait", operator: str = "") -> None:
        """Block the host. `operator` says why, to `analysis/causes.py`."""
        self.check_usable()
        with (
            self.listener.around_wait(name, marks, kind, operator) if self.listener else nullcontext(),
            self.recorder.span(operator, "operator") if operator else nullcontext(),
            self.recorder.span(name, kind, tuple(mark.place for mark in marks)),
        ):
            for mark in marks:
                mark.queue.worker.wait_for(mark.n_ops)
            self._reached(marks)

    def let_all_finish(self) -> None:
        """For our own needs. A GPU would not wait here, so this is listed as no wait, and orders nothing."""
        for queue in [] if self.is_forked else self.queues:
            queue.worker.wait_for(queue.order.n_ops)

    @contextmanager
    def running_at_once(self) -> Iterator[None]:
        """The queues are empty before this and after it, and meanwhile no other thread launches."""
        with self._launching:
            self.let_all_finish()
            yield
            self.let_all_finish()

    def allow_wait(self, queue: Queue, *, is_flagged: bool = True) -> None:
        """Before the host waits for a stream. `set_sync_debug_mode` does not notice every kind of wait."""
        if queue in self.captures:
            raise self.broken_capture("operation not permitted when stream is capturing")
        if is_flagged and self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if is_flagged and self.sync_debug_mode == 1:
            line, library = self.recorder.lines.locate()
            file, _, number = (line or library).rpartition(":")
            text = "called a synchronizing CUDA operation" + (f" (in {library})" if line and library else "")
            warnings.warn_explicit(text, UserWarning, file, int(number or 0))

    def is_reached(self, mark: Mark) -> bool:
        """Never blocks. A yes orders the host after the mark, as a wait does."""
        self.check_usable()
        if mark.capture:
            raise self.broken_capture(
                "operation not permitted on an event last recorded in a capturing stream"
            )
        if self.listener:
            return self.listener.is_reached(mark)
        is_reached = mark.queue.worker.n_finished >= mark.n_ops
        self._reached([mark] if is_reached else [])
        return is_reached

    def _reached(self, marks: Sequence[Mark]) -> None:
        self.notice_fault()
        self.check_usable()
        self.look_at_windows()
        for mark in marks:
            threads.current.thread.learn(mark.clock)
            self.waited_for = joined(self.waited_for, mark.clock)

    # What goes wrong

    def check_usable(self) -> None:
        if self._fault:  # as on a GPU, nothing works after a fault
            raise cuda_error(self._fault)
        if self.is_forked:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must "
                "use the 'spawn' start method"
            )

    def notice_fault(self) -> None:
        for queue in self.queues:
            if not self._fault and (failure := queue.worker.failure):
                with self._tidying:
                    work = queue.in_flight[failure.number - queue.n_released]
                if work.info.kind == "wait":  # it only passes on another stream's
                    continue
                cause, place = str(failure.error), Place(queue.log.number, failure.number + 1)
                is_stray = type(failure.error) is KernelFaultError and (
                    "outside" in cause or "illegal" in cause
                )
                what = (
                    "an illegal memory access was encountered" if is_stray else "device-side assert triggered"
                )
                origin = f"{work.info.title} at {work.line} failed: {cause}"
                self._fault = f"{what}\nA GPU would not say where, but {origin}"
                self.recorder.emit(Fault(self.recorder.now(), origin, place, True))

    def broken_capture(self, text: str) -> RuntimeError:
        for capture in self.captures.values():
            capture.is_invalid = True
        return cuda_error(text)

    def tidy(self, *, is_last: bool = False) -> None:
        """The recorder's thread calls this, so that the script need not."""
        with self._tidying:
            for queue in self.queues:
                queue.release()
            self.run_checks(is_last=is_last)

    def finish(self) -> None:
        """Let every queue empty, as the end of a process does."""
        if marks := [mark for queue in self.queues if (mark := queue.mark()).n_ops > queue.worker.n_finished]:
            with self.recorder.span("the end of the script", "drain", tuple(mark.place for mark in marks)):
                for mark in marks:
                    mark.queue.worker.wait_for(mark.n_ops)
        self.notice_fault()
        self.look_at_windows()
        self.tidy(is_last=True)

    def _shut_down(self) -> None:
        """Python is about to stop the workers. One that was inside torch would crash the process."""
        self._fault = self._fault or "driver shutting down"
        self.let_all_finish()


gpu = Gpu()
