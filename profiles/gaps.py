"""What a profile does not say: launches, work and times that it lacks, and clocks that disagree."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter, itemgetter

from streamscope.common.units import counted, duration
from streamscope.profiles.events import HostEvent, Profile
from streamscope.profiles.streams import Stream
from streamscope.profiles.waits import CLOCK_SLACK_NS
from streamscope.tracing.records import Call, Unexplained

_SHORTEST_NS = 1_000_000  # far longer than a GPU takes to start queued work, or a host to wake
_ROUNDING_NS = 1000  # older files count whole microseconds


def unexplained(streams: list[Stream], waits: dict[HostEvent, Call], end: int) -> list[Unexplained]:
    """Where nothing runs, although an operation is queued or the host waits for the device."""
    ops = []
    for stream in streams:
        for op, launch, enqueued in zip(stream.work, stream.launches, stream.enqueued, strict=True):
            is_held_up = launch is None or (launch in waits and op.kind != "upload")
            ops.append((op.start, op.end, launch.end if launch and not is_held_up else enqueued))
    ops.sort(key=itemgetter(0))
    idle_from = accumulate((op_end for _, op_end, _ in ops), max, initial=0)
    idle_until = [*(start for start, _, _ in ops), end]
    queued_since = list(accumulate((queued for *_, queued in reversed(ops)), min, initial=end))[::-1]
    long = [
        call for call, wait in waits.items() if wait.kind == "wait" and call.end - call.begin > _SHORTEST_NS
    ]
    long.sort(key=attrgetter("begin"))
    waited_until = list(accumulate((call.end for call in long), max))

    found: list[Unexplained] = []
    for begin, until, since in zip(idle_from, idle_until, queued_since, strict=True):
        if until - begin <= _SHORTEST_NS:
            continue
        calls = long[bisect_right(waited_until, begin) : bisect_left(long, until, key=attrgetter("begin"))]
        for first, last in sorted([(since, until), *((call.begin, call.end) for call in calls)]):
            first, last = max(first, begin), min(last, until)
            if found and first < found[-1].end:
                found[-1].end = max(found[-1].end, last)
            elif last - first > _SHORTEST_NS:
                found.append(Unexplained(first, last))
    return found


def clock_error(streams: list[Stream], waits: dict[HostEvent, Call]) -> int:
    """The most by which work seems to start before its launch, or to end after a wait for it."""
    errors = [0]
    for stream in streams:
        errors += [
            call.begin - op.start for op, call in zip(stream.work, stream.launches, strict=True) if call
        ]
    for call, wait in waits.items():
        if wait.kind == "wait":
            for index, n_ops in wait.awaited:
                launch = streams[index].launches[n_ops - 1] if n_ops else None
                if launch and launch.end <= call.begin:  # or another thread was still launching it
                    late = streams[index].ended[n_ops - 1] - call.end
                    errors.append(0 if wait.is_inferred and late <= CLOCK_SLACK_NS else late)
    return error if (error := max(errors)) > _ROUNDING_NS else 0


def notes(
    profile: Profile, streams: list[Stream], waits: dict[HostEvent, Call], gaps: list[Unexplained], error: int
) -> Iterator[str]:
    work = (pair for stream in streams for pair in zip(stream.work, stream.launches, strict=True))
    if kinds := [op.kind for op, launch in work if launch is None]:
        yield (
            f"No launch is in the file for {counted(len(kinds), 'operation')} "
            f"({counted(kinds.count('kernel'), 'kernel')}), so their callers and queue delays are unknown."
        )
    if not any(event.kind == "api" for events in profile.threads.values() for event in events):
        yield "The file has no calls of the GPU's runtime, so it cannot show whether the host waited."
    elif profile.platform not in ("cuda", "rocm", "cpu") and not any(
        wait.kind == "wait" for wait in waits.values()
    ):
        yield (
            f"For {profile.platform} the profiler can leave out the calls that wait, so the host may have "
            "waited where no wait is shown."
        )
    if time := sum(gap.end - gap.time for gap in gaps):
        yield (
            f"For {duration(time)} there was work to finish, but nothing in the file ran. The device was "
            "probably busy with work that is not in the file."
        )
    if n := sum(wait.is_inferred for wait in waits.values()):
        yield f"For {counted(n, 'wait')}, the file does not say what was waited for, so that is inferred."
    if error:
        yield (
            f"The host's and the device's clocks disagree by {duration(error)} or more: work starts before "
            "its launch, or ends after the wait for it. The times are shown as they are."
        )
    if n := sum(op.kind == "graph" for stream in streams for op in stream.work):
        yield (
            f"The kernels inside {counted(n, 'graph')} are not in the file. To see them, record with "
            "--cuda-graph-trace=node."
        )
