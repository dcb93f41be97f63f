"""Works out when everything in a run happens, from its order and from how long each part takes.

There are only three rules:

1. An operation starts when it has been launched, the one before it on its stream has ended, and so has
   any that it depends on. A copy or a large kernel also waits for its part of the device to be free.
2. A launch takes no time on the device, and blocks only if the stream's queue is full.
3. A wait returns when the operations that it names have ended, or the thread that it waits for has got there.

With a recording's own durations, that gives back the recording. With a wait left out, it says what the wait
is worth (`gains.py`). With a card's durations, it says what that GPU would do (`prediction.py`).
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from streamscope.analysis.host_order import Action, Launch, WaitBegins, Woken
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Place

QUEUE_LIMIT = 1024
_FILLS_A_CARD_NS = 10_000  # a longer kernel leaves no room for another stream's
_TAKING_TURNS = 4  # a thread that is silent for so many launches of another was waiting for that one

HostClock = Callable[[int], int]  # from a recorded time to the host time that a thread has used by then


class Latencies(NamedTuple):
    to_start: int  # from the end of a launch to its operation, on an idle stream
    between: int  # from one queued operation to the next
    to_wake: int  # from the end of an operation to the return of a wait for it
    to_return: int  # what a wait takes if there is nothing to wait for


GPU = Latencies(2_000, 1_000, 5_000, 2_000)


class Machine(NamedTuple):
    durations: Sequence[Sequence[int]]  # for each stream, of each operation
    host_clocks: Sequence[HostClock]  # for each thread
    latencies: Latencies
    is_one_card: bool = False  # its durations are those of a kernel that has the whole GPU to itself


class Thread:
    """Maps a thread's recorded times to simulated ones. Between two anchors, the thread just runs."""

    def __init__(self, clock: HostClock, begin: int) -> None:
        self._clock, self._recorded, self._simulated = clock, [begin], [begin]
        self._shifts = [begin - clock(begin)]
        self.wait: Span | None = None
        self.own_copies: list[Place] = []  # which it launched inside that wait
        self.latest = begin

    def now(self, recorded: int) -> int:
        return self.latest if self.wait else self._clock(recorded) + self._shifts[-1]

    def anchor(self, recorded: int, simulated: int) -> None:
        self.latest = simulated = max(simulated, self.latest)
        self._recorded.append(recorded)
        self._simulated.append(simulated)
        self._shifts.append(simulated - self._clock(recorded))

    def time_of(self, recorded: int) -> int:
        """When all has been simulated."""
        n = bisect_right(self._recorded, recorded)
        time = self._clock(recorded) + self._shifts[max(0, n - 1)]
        return min(time, self._simulated[n]) if n < len(self._simulated) else time


class Stream(NamedTuple):
    """Of each operation. What was launched before the simulated part keeps its recorded times."""

    enqueued: list[int]
    costs: list[int]
    starts: list[int]
    ends: list[int]


class Simulation:
    """`actions` are all that the host does from `begin` on. It does not wait in those that are `left_out`."""

    def __init__(
        self,
        recording: Recording,
        machine: Machine,
        actions: Sequence[Action],
        begin: int = 0,
        left_out: Collection[Span] = (),
    ) -> None:
        self._recording, self._machine = recording, machine
        self.threads = [Thread(clock, begin) for clock in machine.host_clocks]
        self.streams = []
        for track in recording.tracks:
            n = min(bisect_left(track.enqueued, begin), len(track.ends))
            self.streams.append(
                Stream(
                    *(each[:n].tolist() for each in (track.enqueued, track.costs, track.starts, track.ends))
                )
            )
        self.full_queues: list[tuple[Launch, int, int, int]] = []  # with its index, and when it blocked
        self._engines_free = Counter[tuple[str, str]]()
        last, n_launches = None, 0
        for action in actions:
            thread = self.threads[action.thread]
            if last and last.thread != action.thread:
                if n_launches >= _TAKING_TURNS and not thread.wait:  # as the main thread and autograd's do
                    thread.anchor(last.time, self.threads[last.thread].latest)
                n_launches = 0
            if isinstance(last := action, Launch):
                self._launch(thread, last)
                n_launches += 1
            elif isinstance(action, WaitBegins):
                thread.anchor(action.time, thread.now(action.time))
                thread.wait, thread.own_copies = action.span, []
            elif isinstance(action, Woken):
                woken = self.threads[action.by].now(action.time)
                thread.anchor(action.time, max(thread.now(action.began), woken))
            else:
                self._return_from_wait(thread, action.time, blocks=thread.wait not in left_out)

    def end_of(self, place: Place) -> int:
        """When a stream has got that far. This is all that an event is."""
        if place.stream >= len(self.streams):
            return 0
        ends = self.streams[place.stream].ends
        n = min(place.n_ops - self._recording.tracks[place.stream].first, len(ends))
        return ends[n - 1] if n > 0 else 0

    def _launch(self, thread: Thread, launch: Launch) -> None:
        stream, (to_start, between, *_) = self.streams[launch.stream], self._machine.latencies
        now, i = thread.now(launch.time), len(stream.ends)
        if launch.cost and i >= QUEUE_LIMIT and (has_room := stream.ends[i - QUEUE_LIMIT]) > now:
            self.full_queues.append((launch, i, now, has_room))
            thread.anchor(launch.time, now)
            thread.anchor(launch.time, now := has_room)
        thread.latest = now
        stream.costs.append(launch.cost and max(1, thread.now(launch.returns) - now))
        start = thread.now(launch.returns) + to_start
        if i:
            now, start = max(now, stream.enqueued[-1]), max(start, stream.ends[-1] + between)
        if launch.awaited:
            start = max(start, self.end_of(launch.awaited) + between)
        start = max(start, now)
        duration = self._machine.durations[launch.stream][i]
        if engine := self._engine_of(launch, i, duration):
            start = max(start, self._engines_free[engine])
            self._engines_free[engine] = start + duration
        end = start + duration
        stream.enqueued.append(now)
        stream.starts.append(start)
        stream.ends.append(end)
        if thread.wait and thread.wait.kind != "queue full":
            thread.own_copies.append(
                Place(launch.stream, self._recording.tracks[launch.stream].first + i + 1)
            )

    def _engine_of(self, launch: Launch, i: int, duration: int) -> tuple[str, str] | None:
        """All streams share the cores, and one copy engine for each direction."""
        if launch.engine or not self._machine.is_one_card or duration <= _FILLS_A_CARD_NS:
            return launch.engine
        track = self._recording.tracks[launch.stream]
        is_sleep = self._recording.table[track.ops[i]].dtype == "cycles"  # `_sleep` uses one thread
        return None if is_sleep else (track.device, "cores")

    def _return_from_wait(self, thread: Thread, recorded: int, *, blocks: bool) -> None:
        assert thread.wait
        now, wait, thread.wait = thread.latest, thread.wait, None
        if blocks and wait.kind != "queue full":  # whether the queue is full is for `_launch` to find out
            done = max(map(self.end_of, [*wait.awaited, *thread.own_copies]))
            latencies = self._machine.latencies
            now = done + latencies.to_wake if done > now else now + latencies.to_return
        thread.anchor(recorded, now)
