"""Records a learner's script: each call with its line, each thread, and what it prints."""

import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamscope.tracing import records
from streamscope.tracing.own_time import own_time
from streamscope.tracing.recorder import Lane, Recorder, Sink
from streamscope.tracing.records import Call, CallKind, OpInfo, Place
from streamscope.tracing.script_lines import ScriptLines

_LONGEST_TEXT = 4096
_NAMED_THREADS = 32  # a later one gets the lane of one that has ended. A script may start one for each step


class ScriptRecorder(Recorder):
    def __init__(self, sink: Sink, script: Path) -> None:
        super().__init__(sink)
        self.lines = ScriptLines(script, lambda name, lines: self.emit(records.SourceFile(name, lines)))
        self._ordering = threading.RLock()  # of records that must be in the order of their times
        self._local = threading.local()
        self._local.calls = self._calls
        self._spare_lanes: list[Lane] = []
        self.last_entry_of_all = 0
        self.emit(records.ThreadOpened("host"))
        self.emit(records.StepBegan(0))  # its loop is found later, from the records

    def enter(self, call: Call) -> int:
        """Returns the time."""
        self._depth += 1
        return self._add(self.now(), call, own_time.take())

    def leave(self) -> None:
        self._add(self.now(), None, own_time.take())
        self._depth -= 1

    def _add(self, time: int, call: Call | None, own_time_before: int) -> int:
        self._own_calls().append((time, call, own_time_before))
        self._local.last_entry = self.last_entry_of_all = time
        return time

    @contextmanager
    def span(
        self, name: str, kind: CallKind = "other", awaited: tuple[Place, ...] = (), *, is_brief: bool = False
    ) -> Iterator[None]:
        is_own = own_time.set_running(own_time.is_running and not awaited)
        line, library = self.lines.locate()
        # To a script, our own `decode` is one more launch.
        self.enter(Call(name, None, awaited, "launch" if kind == "enqueue" else kind, line, library=library))
        try:
            yield
        finally:
            self.leave()
            own_time.set_running(is_own)

    @contextmanager
    def plain_span(self, call: Call) -> Iterator[None]:
        self.enter(call)
        try:
            yield
        finally:
            self.leave()

    def add_past_call(self, call: Call, began: int, own_time_before: int) -> None:
        """One that ends now. The thread has made no other since it began."""
        own_time.take()
        self._add(began, call, own_time_before)
        self._add(self.now(), None, 0)

    def last_entry(self) -> int:
        """When this thread last entered or left a call, or 0."""
        return getattr(self._local, "last_entry", 0)

    def index_of(self, info: OpInfo) -> int:
        if (index := self._op_indices.get(info)) is not None:
            return index
        with self._ordering:
            return super().index_of(info)

    def printed(self, text: str) -> None:
        with self._ordering:
            if len(text) > _LONGEST_TEXT:  # half a path, or of a traceback's frame, would not be recognised
                text = re.sub(r"\A(.*\n(    .*\n)*(?=.)|\S{0,255})", "", text[-_LONGEST_TEXT:])
            self.emit(records.Printed(self.now(), text))

    def _own_calls(self) -> Lane:
        if not hasattr(self._local, "calls"):
            with self._ordering:
                is_later = len(self._threads) >= _NAMED_THREADS
                if self._spare_lanes:
                    self._local.calls = self._spare_lanes.pop()
                else:
                    name = threading.current_thread().name.partition(" (")[0] or "thread"
                    self.emit(records.ThreadOpened("later threads" if is_later else name))
                    self._local.calls = Lane()
                    self._threads.append(self._local.calls)
                if is_later:  # a thread's local objects go when it ends
                    self._local.until_the_end = set()
                    weakref.finalize(self._local.until_the_end, self._spare_lanes.append, self._local.calls)
        calls: Lane = self._local.calls
        return calls
