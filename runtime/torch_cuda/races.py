"""Finds races by order, never by timing, so that a lucky run hides none.

A clock says, for each stream, how many of its operations are sure to have run. The host and each stream have
one. A launch passes the host's to the stream; a stream's wait for an event passes one stream's to another; a
wait of the host passes a stream's to the host. Two uses of the same bytes race if one writes, and the later
one's clock does not include the earlier.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from streamscope.runtime.torch_cuda.regions import Region, overlap
from streamscope.tracing.records import Race

Clock = dict[int, int]  # never changed, only replaced
Mode = Literal["reads", "writes", "updates"]  # the last is atomic

_MOST_USES = 1024  # for each allocation and stream. Equal uses count once


def joined(a: Clock, b: Clock) -> Clock:
    return a | {stream: n for stream, n in b.items() if n > a.get(stream, 0)}


class Turn(NamedTuple):
    """One operation of a stream, or something that the host does itself."""

    name: str
    line: str
    time: int
    clock: Clock
    stream: int | None = None
    number: int = 0  # in its stream, from 1
    stream_name: str = ""
    graph: int = 0  # the branches of a graph are checked against each other, apart from all else


@dataclass(eq=False, slots=True)
class History:
    """What has been done with one allocation."""

    describe: Callable[[], str]
    # By graph and stream, oldest first. Of equal uses only the last is kept: to order it orders them all.
    uses: dict[tuple[int, int], dict[tuple[Mode, Region, str], Turn]] = field(default_factory=dict)


class Access(NamedTuple):
    history: History
    mode: Mode
    region: Region


class RaceChecker:
    """It must be given the turns in the order in which the host made them."""

    def __init__(self, report: Callable[[Race], None]) -> None:
        self._report = report
        self._reported: set[tuple[str, str, bool]] = set()  # a pair of lines is reported once

    def check(self, turn: Turn, accesses: Sequence[Access], host_clock: Clock) -> None:
        for history, mode, region in accesses:
            for (graph, stream), uses in history.uses.items():
                if stream == turn.stream or graph != turn.graph:
                    continue
                for (earlier_mode, earlier_region, line), earlier in reversed(uses.items()):
                    if earlier.number <= turn.clock.get(stream, 0):
                        break
                    conflicts = mode != earlier_mode or mode == "writes"
                    if (
                        conflicts
                        and (line, turn.line, False) not in self._reported
                        and overlap(region, earlier_region)
                    ):
                        self._found(earlier, turn, _race(history, earlier, earlier_mode, turn, mode))
            if turn.stream is not None:  # all that comes later is ordered after what the host did
                uses = history.uses.setdefault((turn.graph, turn.stream), {})
                uses.pop((mode, region, turn.line), None)
                uses[mode, region, turn.line] = turn
                n_known = host_clock.get(turn.stream, 0)
                while len(uses) > _MOST_USES or next(iter(uses.values())).number <= n_known:
                    del uses[next(iter(uses))]

    def check_freeing(self, freeing: Turn, history: History, safe_streams: set[int]) -> None:
        """torch gives freed memory to the next tensor of the stream that made it, whose clock this is."""
        for (graph, stream), uses in history.uses.items():
            last = next(reversed(uses.values()))
            is_unordered = (
                not graph and stream not in safe_streams and last.number > freeing.clock.get(stream, 0)
            )
            if is_unordered and (last.line, freeing.line, True) not in self._reported:
                message = (
                    f"{history.describe()} is freed at {freeing.line}, while {last.name} at {last.line} "
                    f"may still be using it on {_in_words(last)}. torch can give its memory to the next "
                    f"tensor at once. To fix it, call .record_stream({_as_code(last)}) on it before it "
                    "is freed."
                )
                self._found(last, freeing, message, is_warning=True)

    def _found(self, first: Turn, second: Turn, message: str, *, is_warning: bool = False) -> None:
        self._reported.add((first.line, second.line, is_warning))
        self._report(Race(first.line, second.line, first.time, second.time, message, is_warning))


DEFAULT_STREAM = "the default stream"
TO_FIX = " To fix it, "


def _as_code(turn: Turn) -> str:
    if turn.stream_name == DEFAULT_STREAM:
        return "torch.cuda.default_stream()"
    return f"<{turn.stream_name}>" if " " in turn.stream_name else turn.stream_name  # it has no variable


def _in_words(turn: Turn) -> str:
    return turn.stream_name if " " in turn.stream_name else f"stream `{turn.stream_name}`"


def _race(history: History, first: Turn, first_mode: Mode, second: Turn, second_mode: Mode) -> str:
    place, fix = "the host", f"{_as_code(first)}.synchronize()"
    if second.stream is not None:
        place, fix = _in_words(second), f"{_as_code(second)}.wait_stream({_as_code(first)})"
    return (
        f"{first.name} at {first.line} {first_mode} {history.describe()} on {_in_words(first)}, and "
        f"{second.name} at {second.line} {second_mode} it on {place}. Nothing makes the second wait for "
        f"the first.{TO_FIX}call {fix} before {second.line}."
    )
