"""One host thread's calls, nested and indexed by time."""

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from operator import attrgetter

from streamscope.tracing.records import CallKind, Calls, Place
from streamscope.tracing.track import NEVER, follow

DEEPEST_CALL = 512
_BEGIN, _END = attrgetter("begin"), attrgetter("end")


@dataclass(slots=True, eq=False)
class Span:
    """A call on the host."""

    name: str
    line: int | None
    awaited: tuple[Place, ...]  # a call that blocks waits for these
    kind: CallKind
    source: str
    is_inferred: bool
    library: str
    thread: int
    parent: "Span | None"
    begin: int
    end: int = NEVER

    @property
    def stack(self) -> list["Span"]:
        """This call and those around it, outermost first."""
        spans = [self]
        while parent := spans[-1].parent:
            spans.append(parent)
        return spans[::-1]


class HostThread:
    def __init__(self, name: str) -> None:
        self.name = name
        # Each time that it entered or left a call, and the innermost call that it was in after that.
        self.times = array("q")
        self.spans: list[Span | None] = []
        self.own = array("q")  # a script's own time that led up to each, as far as the last that has any
        # A profile has very many calls, so the few that concern the device are also kept apart.
        self.waits: list[Span] = []
        self.launches: list[Span] = []
        self.marks: list[Span] = []  # the program's own ranges, which may nest
        self.phases: list[Span] = []  # the calls of our own loop that say which phase it is in
        self._depth = 0

    def add(self, record: Calls) -> None:
        if not follow(self.times, record.times):
            raise ValueError("a call is out of order")
        if record.own:
            if len(record.own) != len(record.times):
                raise ValueError("its lists differ in length")
            self.own.extend([0] * (len(self.times) - len(self.own)) + record.own)
        current = self.spans[-1] if self.spans else None
        for time, call in zip(record.times, record.calls, strict=True):
            if call:
                if self._depth == DEEPEST_CALL:
                    raise ValueError("calls nest too deeply")
                current = Span(*call, record.thread, current, time)
                self._depth += 1
                if call.awaited or call.kind == "launch":
                    outermost = self.waits if call.awaited else self.launches
                    if not outermost or outermost[-1].end != NEVER:
                        outermost.append(current)
                elif call.kind in ("step", "annotation"):
                    self.marks.append(current)
                elif call.kind in ("enqueue", "sample", "work") and not current.parent:
                    self.phases.append(current)
            elif current:
                current.end, current = time, current.parent
                self._depth -= 1
            else:
                raise ValueError("a call ends that never began")
            self.times.append(time)
            self.spans.append(current)

    def forget_before(self, time: int) -> None:
        n = max(0, bisect_left(self.times, time) - 1)  # the last one says which call it is still in
        del self.times[:n], self.spans[:n], self.own[:n]
        for spans in (self.waits, self.launches, self.phases):
            del spans[: bisect_left(spans, time, key=_END)]
        self.marks = [each for each in self.marks if each.end >= time]

    def span_at(self, time: int) -> Span | None:
        """The innermost call that it is in."""
        return self.spans[n - 1] if (n := bisect_right(self.times, time)) else None

    def last_launch_before(self, time: int) -> int:
        """When it began, or -1."""
        return self.launches[n - 1].begin if (n := bisect_right(self.launches, time, key=_BEGIN)) else -1

    def spans_begun(self, begin: int = 0, end: int = NEVER) -> list[Span]:
        first, last = bisect_left(self.times, begin), bisect_left(self.times, end)
        return list(dict.fromkeys(span for span in self.spans[first:last] if span and span.begin >= begin))


def during(spans: list[Span], begin: int, end: int) -> list[Span]:
    """Of a thread's waits, launches or phases, those that take up any of [begin, end)."""
    return spans[bisect_right(spans, begin, key=_END) : bisect_left(spans, end, key=_BEGIN)]
