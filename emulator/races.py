"""Finds races by order, never by timing, so that a lucky run hides none.

A clock says, for each stream, how many of its operations are sure to have run. Each stream has one, and so
has each thread of the host. A launch passes the thread's to the stream; a stream's wait for an event passes
one stream's to another; a wait of the host passes a stream's to the thread. Two uses of the same bytes race
if one writes, and the later one's clock does not include the earlier.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from streamscope.emulator.last_uses import LastUses, Use
from streamscope.emulator.regions import Region
from streamscope.tracing.records import Race

Clock = dict[int, int]  # never changed, only replaced
# "updates" is atomic. With "uses", we know only that the memory was touched at some time.
Mode = Literal["reads", "writes", "updates", "uses"]
Pool = tuple[int, bool]  # torch keeps freed memory for the stream that made it, and small blocks apart

DEFAULT_STREAM = "the default stream"
TO_FIX = " To fix it, "

new_order_number = count().__next__  # a stream's or a thread's place in every clock
next_moment = count().__next__  # of allocations and frees


def joined(a: Clock, b: Clock) -> Clock:
    return a | {stream: n for stream, n in b.items() if n > a.get(stream, 0)}


class Turn(NamedTuple):
    """One operation of a stream, or something that a thread of the host does itself."""

    name: str
    line: str
    time: int
    clock: Clock
    order: int = -1  # the stream or the thread
    number: int = 0  # in that, from 1
    stream_name: str = ""  # empty on the host
    graph: int = 0  # the branches of a graph are checked against each other, apart from all else
    waited_for: Clock | None = None  # by any thread of the host
    library: str = ""  # its line, if the script's line called one

    @property
    def where(self) -> str:
        """A library's own thread has no line of the script."""
        return self.line or self.library

    @property
    def place(self) -> str:
        return f"{self.line} (in {self.library})" if self.line and self.library else self.where

    def follows(self, other: "Turn") -> bool:
        return other.order == self.order or other.number <= self.clock.get(other.order, 0)


@dataclass(eq=False, slots=True)
class History:
    """What has been done with one allocation."""

    describe: Callable[[], str]
    pool: Pool | None = None
    made_at: int = field(default_factory=next_moment)
    is_freed: bool = False
    before: "History | None" = None  # until its first use: a freed tensor whose memory it may have got
    # By graph and order, and then by mode, call and line. Each has its last turn, and the newest comes last.
    uses: dict[tuple[int, int], dict[tuple[Mode, str, str], tuple[Turn, LastUses]]] = field(
        default_factory=dict
    )


class Access(NamedTuple):
    history: History
    mode: Mode
    region: Region


class _Freed(NamedTuple):
    moment: int
    last_use: Turn
    freeing: Turn
    tensor: str


class RaceChecker:
    """It must be given the turns in the order in which the host made them."""

    def __init__(
        self, report: Callable[[Race], None], unchecked: Callable[[str], None] = lambda _: None
    ) -> None:
        self._report, self._unchecked = report, unchecked
        self._reported: set[tuple[str, str, bool]] = set()  # a pair of lines is reported once
        self._freed: dict[Pool, dict[tuple[int, str, str], _Freed]] = defaultdict(dict)

    def check(self, turn: Turn, accesses: Sequence[Access], host_clock: Clock) -> None:
        for access in accesses:
            history, mode, region = access
            if region.bounds[0] == region.bounds[1]:
                continue
            for earlier_mode, last, uses in _unordered(history, turn):
                conflicts = mode != earlier_mode or mode in ("writes", "uses")
                is_new = (last.where, turn.where, False) not in self._reported
                if conflicts and is_new and uses.could_overlap(region):
                    self._compare(access, turn, earlier_mode, last, uses)
            if history.before and not turn.graph:
                self._check_first_use(history, history.before, turn)
            if history.pool in self._freed and not turn.graph:
                self._check_reuse(history, self._freed[history.pool], turn)
            if turn.stream_name or mode != "uses":
                lines, key = (
                    history.uses.setdefault((turn.graph, turn.order), {}),
                    (mode, turn.name, turn.where),
                )
                uses = lines.pop(key)[1] if key in lines else LastUses(region.bounds)
                uses.add(region, Use(turn.number, turn.time), host_clock.get(turn.order, 0))
                lines[key] = turn, uses

    def _compare(self, access: Access, turn: Turn, earlier_mode: Mode, last: Turn, uses: LastUses) -> None:
        (history, mode, region), n_before = access, turn.clock.get(last.order, 0)
        use = uses.last_in(region.runs())
        if use.number > n_before and mode == "uses" and not turn.stream_name:
            self._unchecked(
                f"Code that we cannot see into may have used {history.describe()}, through NumPy or an "
                f"address, while {last.name} at {last.place} may still have been running."
            )
        elif use.number > n_before and "uses" in (mode, earlier_mode):
            self._unchecked(
                f"A kernel in a graph uses other parts of {history.describe()} in each replay, so we cannot "
                f"tell whether {last.where} and {turn.where} use the same part."
            )
        elif use.number > n_before:
            first = last._replace(time=use.time, number=use.number)
            self._found(first, turn, _race(history, first, earlier_mode, turn, mode))
        elif uses.forgotten > n_before:
            self._unchecked(
                f"{last.name} at {last.place} used more parts of {history.describe()} than the check keeps, "
                f"so the oldest were not compared with {turn.where}."
            )

    def note_freeing(self, freeing: Turn, history: History, moment: int, safe_streams: set[int]) -> None:
        """That is harmless by itself. It is the next tensor in this memory that can race with a last use."""
        assert history.pool
        for _, last, _ in _unordered(history, freeing):
            if last.order not in safe_streams and (last.where, freeing.where, True) not in self._reported:
                freed = _Freed(moment, last, freeing, history.describe())
                self._freed[history.pool][last.order, last.where, freeing.where] = freed
                safe_streams = {*safe_streams, last.order}  # its last use stands for the others

    def _check_reuse(self, history: History, freed: dict[tuple[int, str, str], _Freed], turn: Turn) -> None:
        for key, (moment, last, freeing, tensor) in list(freed.items()):
            if moment < history.made_at and not turn.follows(last):
                message = (
                    f"{tensor} is freed at {freeing.place}, while {last.name} at {last.place} may still be "
                    f"using it on {_in_words(last)}. torch can give its memory to the next tensor at once, "
                    f"such as that of {turn.name} at {turn.place}.{TO_FIX}call "
                    f".record_stream({_as_code(last)}) on it before it is freed."
                )
                self._found(freed.pop(key).last_use, freeing, message, is_warning=True)
            elif history.pool and turn.order == history.pool[0] and turn.follows(last):
                del freed[key]

    def _check_first_use(self, history: History, before: History, turn: Turn) -> None:
        history.before = None
        for _, last, _ in _unordered(before, turn):
            if history.pool and last.order == history.pool[0]:
                message = (
                    f"{history.describe()} may have got the memory of {before.describe()}, which was freed. "
                    f"{last.name} at {last.place} may still be using that on {_in_words(last)}, when "
                    f"{turn.name} at {turn.place} uses it on {_in_words(turn)}.{TO_FIX}call "
                    f"{_as_code(turn)}.wait_stream({_as_code(last)}) before {turn.where}."
                )
                self._found(last, turn, message, is_warning=True)
                return

    def note_freed_input(self, history: History, line: str, replay: Turn) -> None:
        message = (
            f"{history.describe()} was freed, but the graph that is replayed at {replay.place} still uses "
            f"its memory, at {line}. torch can give that to any new tensor.{TO_FIX}keep the tensor, and give "
            "it new values with copy_."
        )
        self._found(replay._replace(line=line, library=""), replay, message, is_warning=True)

    def _found(self, first: Turn, second: Turn, message: str, *, is_warning: bool = False) -> None:
        if (key := (first.where, second.where, is_warning)) not in self._reported:
            self._reported.add(key)
            self._report(Race(first.where, second.where, first.time, second.time, message, is_warning))


def _unordered(history: History, turn: Turn) -> Iterator[tuple[Mode, Turn, LastUses]]:
    """The lines whose last use may not have finished when this turn begins."""
    for (graph, _), lines in history.uses.items():
        for (mode, _, _), (last, uses) in reversed(lines.items()):
            if graph != turn.graph or turn.follows(last):
                break
            if last.stream_name or turn.stream_name:  # what two threads do to each other is not CUDA's affair
                yield mode, last, uses


def _as_code(turn: Turn) -> str:
    if turn.stream_name == DEFAULT_STREAM:
        return "torch.cuda.default_stream()"
    return f"<{turn.stream_name}>" if " " in turn.stream_name else turn.stream_name  # it has no variable


def _in_words(turn: Turn) -> str:
    if not turn.stream_name:
        return "the host"
    return turn.stream_name if " " in turn.stream_name else f"stream `{turn.stream_name}`"


def _race(history: History, first: Turn, first_mode: Mode, second: Turn, second_mode: Mode) -> str:
    if not first.stream_name:
        fix = "make the second thread wait for the first, with a queue, a lock or join(),"
    elif second.waited_for and second.waited_for.get(first.order, 0) >= first.number:
        fix = (
            "wait for the thread that has waited for it, with queue.Queue, threading.Event or join(). A "
            "plain variable or a pipe does not count here. Do that"
        )
    elif not second.stream_name:
        fix = f"call {_as_code(first)}.synchronize()"
    else:
        fix = f"call {_as_code(second)}.wait_stream({_as_code(first)})"
    return (
        f"{first.name} at {first.place} {first_mode} {history.describe()} on {_in_words(first)}, and "
        f"{second.name} at {second.place} {second_mode} it on {_in_words(second)}. Nothing makes the second "
        f"wait for the first.{TO_FIX}{fix} before {second.where}."
    )
