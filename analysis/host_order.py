"""A recording as `simulation.py` needs it: what the host did, in order."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import WAIT_FOR_THREAD, Place
from streamscope.tracing.track import NEVER

_TIME, _BEGIN = attrgetter("time"), attrgetter("begin")


class Launch(NamedTuple):
    time: int
    thread: int
    stream: int
    cost: int  # 0 for a graph's later kernels
    returns: int  # the call, which is one for a whole graph
    awaited: Place | None  # on another stream
    engine: tuple[str, str] | None  # for a copy to or from the host, its device and its direction


class WaitBegins(NamedTuple):
    time: int
    thread: int
    span: Span


class WaitEnds(NamedTuple):
    time: int
    thread: int


class Woken(NamedTuple):
    """The end of a wait for another thread."""

    time: int
    thread: int
    began: int
    by: int


Action = Launch | WaitBegins | WaitEnds | Woken


def host_order(recording: Recording, begin: int = 0, end: int = NEVER) -> list[Action]:
    """Of [begin, end). Operations and waits that have not ended are left out."""
    waits = [
        span
        for thread in recording.threads
        for span in thread.waits[bisect_left(thread.waits, begin, key=_BEGIN) :]
        if span.begin < end and span.end != NEVER
    ]
    calls = []
    if len(recording.threads) > 1:
        copying = (span for span in waits if span.kind != "wait")
        calls = sorted([*copying, *(s for thread in recording.threads for s in thread.launches)], key=_BEGIN)
    launches = [
        each for n in range(len(recording.tracks)) for each in _launches(recording, n, calls, begin, end)
    ]
    actions: list[Action] = [*_wakings(recording, begin, end)] if len(recording.threads) > 1 else []
    for span in waits:
        actions += WaitBegins(span.begin, span.thread, span), WaitEnds(span.end, span.thread)
    # At one instant the launches come last, since a copy that blocks is launched inside its wait.
    return sorted([*actions, *launches], key=_TIME)


def _wakings(recording: Recording, begin: int, end: int) -> Iterator[Woken]:
    """We take it that a thread was woken by the one that was active last."""
    threads = list(enumerate(recording.threads))
    for span in (span for thread in recording.threads for span in thread.spans_begun(begin, end)):
        if span.name == WAIT_FOR_THREAD and span.end < end:
            others = ((n, each.times) for n, each in threads if n != span.thread)
            lasts = ((times[i - 1], n) for n, times in others if (i := bisect_left(times, span.end)))
            if (last := max(lasts, default=(0, 0)))[0] > span.begin:
                yield Woken(span.end, span.thread, span.begin, last[1])


def _launches(recording: Recording, stream: int, calls: list[Span], begin: int, end: int) -> list[Launch]:
    track, launches, returns = recording.tracks[stream], [], 0
    begins = [span.begin for span in calls]
    for i in range(
        bisect_left(track.enqueued, begin), min(bisect_left(track.enqueued, end), len(track.ends))
    ):
        time, cost, kind = track.enqueued[i], track.costs[i], recording.table[track.ops[i]].kind
        thread = calls[n - 1].thread if (n := bisect_right(begins, time)) else 0
        returns = time + cost if cost else max(time, returns)
        awaited = recording.dependencies.get(Place(stream, track.first + i + 1))
        engine = (track.device, kind) if kind in ("upload", "download") else None
        launches.append(Launch(time, thread, stream, cost, returns, awaited, engine))
    return launches
