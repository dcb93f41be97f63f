"""Hands each turn to the race checker, in the host's order and away from the script's thread."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from streamscope.emulator import threads
from streamscope.emulator.listener import Listener
from streamscope.emulator.pages import Window
from streamscope.emulator.queues import Queue, Work
from streamscope.emulator.races import Access, Clock, History, RaceChecker, Turn
from streamscope.tracing.records import Race, Unchecked
from streamscope.tracing.script_recorder import ScriptRecorder

_MOST_UNCHECKED = 20  # more would tell nobody anything


class Checks:
    recorder: ScriptRecorder
    listener: Listener | None = None
    is_forked = False

    def __init__(self) -> None:
        self.checker = RaceChecker(self._report_race, self.unchecked)
        # Pinned memory whose address the script has, and each stream's last use of it.
        self.windows: dict[History, tuple[Window, dict[Queue, int]]] = {}
        # Each check waits until that many operations of its queue have run: only then is their memory known.
        self._waiting: deque[tuple[Queue | None, int, Callable[[], None]]] = deque()
        self._unchecked: set[str] = set()
        self.waited_for: Clock = {}  # by any thread
        self._test = ""  # whose turns are being checked

    def begin_test(self, name: str) -> None:
        self.check_later(partial(setattr, self, "_test", name))

    def _report_race(self, race: Race) -> None:
        if self._test:
            race = replace(race, message=f"In {self._test}: {race.message}")
        self.recorder.emit(race)
        if self.listener:
            self.listener.on_race(race)

    def unchecked(self, message: str) -> None:
        """The summary then says this, and not that no race was found."""
        if message not in self._unchecked and len(self._unchecked) < _MOST_UNCHECKED:
            self._unchecked.add(message)
            self.recorder.emit(Unchecked(message))

    def check_later(self, check: Callable[[], None]) -> None:
        self._waiting.append((None, 0, check))

    def check_work(self, queue: Queue | None, turn: Turn, work: Work, host_clock: Clock) -> None:
        def check() -> None:
            if queue and work.shown:
                work.accesses = work.shown.pop(0)
            self.checker.check(turn, work.accesses, host_clock)

        self._waiting.append((queue, turn.number, check))

    def check_inputs(self, inputs: dict[History, str], replay: Turn) -> None:
        for history in [each for each in inputs if each.is_freed]:
            self.check_later(partial(self.checker.note_freed_input, history, inputs.pop(history), replay))

    def used_by_host(self, name: str, accesses: Sequence[Access]) -> None:
        if self.is_forked:
            return
        host, (line, library) = threads.current.thread, self.recorder.lines.locate()
        number, now = host.take_turn(), self.recorder.now()
        turn = Turn(
            name, line, now, host.clock, host.number, number, waited_for=self.waited_for, library=library
        )
        self.check_later(partial(self.checker.check, turn, accesses, host.clock))

    def look_at_window(self, history: History, window: Window) -> None:
        """Call this before anything changes what the host is ordered after, or what is queued."""
        if touched := window.take_touched():
            self.used_by_host("", [Access(history, "uses", touched)])

    def look_at_windows(self) -> None:
        clock = threads.current.thread.clock
        for history, (window, last_uses) in list(self.windows.items()):
            if any(n > clock.get(queue.order.number, 0) for queue, n in last_uses.items()):
                self.look_at_window(history, window)
            else:
                self.windows.pop(history, None)

    def run_checks(self, *, is_last: bool) -> None:
        while self._waiting:
            queue, n_ops, check = self._waiting[0]
            if queue and queue.n_released < n_ops and not (is_last or queue.worker.failure):
                break
            self._waiting.popleft()
            check()
