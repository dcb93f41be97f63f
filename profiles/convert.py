"""Makes our own records from a profile's events."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain
from statistics import median_low

from streamscope.common.paths import shorten_paths
from streamscope.common.units import counted
from streamscope.profiles import gaps
from streamscope.profiles.amounts import Amount
from streamscope.profiles.call_stacks import nest
from streamscope.profiles.events import DeviceEvent, HostEvent, Profile, ProfileError, ThreadId
from streamscope.profiles.kernel_names import family_of, short_name
from streamscope.profiles.operator_shapes import add_amounts
from streamscope.profiles.overheads import FULL_QUEUE
from streamscope.profiles.streams import ApiCalls, Stream, sort_into_streams
from streamscope.profiles.waits import WaitFinder
from streamscope.tracing import records
from streamscope.tracing.records import PROFILER_STEP, Call, OpInfo, Record

_CALLS_AT_ONCE = 10_000
_SECOND = 10**9
_WEEK = 7 * 24 * 3600 * _SECOND


def to_records(profile: Profile, name: str) -> Iterator[Record | float]:
    """The records; and between them, the share that is done."""
    _drop_calls_without_times(profile)
    _drop_far_events(profile)
    if profile.n_damaged:
        damaged = f"{counted(profile.n_damaged, 'event')}, first {profile.first_damage}"
        profile.notes.insert(0, f"Left out as damaged: {damaged}.")
    host_events = list(chain.from_iterable(profile.threads.values()))
    calls = ApiCalls([event for event in host_events if event.kind == "api"])
    _drop_work_without_times(profile, calls, host_events)
    _shorten_paths(profile, host_events)
    end = _move_to_zero(profile, host_events)
    yield 0.1
    streams = sort_into_streams(profile.work, calls)
    finder = WaitFinder(profile, streams, calls)
    yield 0.2
    waits = finder.find_all()
    _show_loading(profile, finder)
    plain_call = cache(lambda name, is_launch: Call(name, kind="launch" if is_launch else "api"))

    def api_call(event: HostEvent) -> Call:
        # A profile can end before a launch's work has run.
        is_launch = event in finder.launched or "Launch" in event.name
        return waits.get(event) or plain_call(event.name, is_launch)

    yield _run_info(profile, streams, name)
    threads = _main_first(profile, finder)
    operators: dict[HostEvent, list[HostEvent]] = {}
    n_done = 0
    n_with_id = Counter(thread[1] for thread in threads)
    for number, thread in enumerate(threads):
        process = f"process {profile.processes[thread[0]]} " if n_with_id[thread[1]] > 1 else ""
        yield records.ThreadOpened(shorten_paths(f"{process}thread {thread[1]}"))
        nested = nest(profile.threads[thread], api_call)
        operators |= nested.operators
        for i in range(0, len(nested.times), _CALLS_AT_ONCE):
            yield records.Calls(
                nested.times[i : i + _CALLS_AT_ONCE], nested.calls[i : i + _CALLS_AT_ONCE], number
            )
            yield 0.3 + 0.55 * min(1, (n_done + i / 2) / len(host_events))
        n_done += len(profile.threads[thread])

    add_amounts(streams, operators)
    error, table, charged = gaps.clock_error(streams, waits), dict[OpInfo, int](), set[HostEvent | None]()
    for stream, group in zip(streams, _groups(profile, streams), strict=True):
        yield _stream_opened(stream, group)
        yield from _operations(stream, table, operators, charged)
        yield records.Finished(
            stream.index, [time for op in stream.work for time in (op.start, op.end)], error
        )
        yield 0.85 + 0.1 * stream.index / len(streams)
    yield from finder.dependencies()
    unexplained = gaps.unexplained(streams, waits, end)
    if profile.platform == "cpu":  # `run` leaves out only the work from before the profile, which runs first
        unexplained = [each for each in unexplained if any(each.time < own.work[0].start for own in streams)]
    yield from unexplained
    yield from map(records.Note, [*profile.notes, *gaps.notes(profile, streams, waits, unexplained, error)])
    yield records.StepBegan(0)  # its loop is found later, from the records
    # After the end, so that the last step holds an event of no duration there.
    yield records.Stopped(end + 1, "stopped")


def _drop_calls_without_times(profile: Profile) -> None:
    """When the profiler loses an event's times, it writes 0. The next event is then much later."""
    events = list(chain.from_iterable(profile.threads.values()))
    times = chain((each.begin for each in events), (op.start for op in profile.work))
    first = min((time for time in times if time > 0), default=0)
    lost = {
        each
        for each in events
        if each.begin <= 0 and first - max(0, each.end) > _SECOND * (60 if each.end else 1)
    }
    if lost:
        profile.notes.append(f"Left out, since the profiler lost their times: {counted(len(lost), 'call')}.")
        profile.threads = {
            thread: [each for each in own if each not in lost] for thread, own in profile.threads.items()
        }


def _drop_far_events(profile: Profile) -> None:
    """A time that was never set can be any number, and one such event would stretch the run to years."""
    calls = chain.from_iterable(profile.threads.values())
    times = chain((each.begin for each in calls), (op.start for op in profile.work))
    middle = median_low([time for time in times if time > 0] or [0])

    def is_near(name: str, begin: int, end: int) -> bool:
        if not (near := middle - _WEEK < begin <= max(begin, end) < middle + _WEEK):
            profile.leave_out(f"{shorten_paths(name):.40}: its time is over a week from the others")
        return near

    # Work at time 0 has a note of its own.
    profile.work = [
        op for op in profile.work if op.start == 0 == op.end or is_near(op.name, op.start, op.end)
    ]
    for own in profile.threads.values():
        own[:] = [each for each in own if is_near(each.name, each.begin, each.end)]


def _drop_work_without_times(profile: Profile, calls: ApiCalls, host_events: list[HostEvent]) -> None:
    first = min((event.begin for event in host_events), default=None)
    if first is None:
        first = min((op.start for op in profile.work if op.start > 0), default=0)

    def has_times(op: DeviceEvent) -> bool:
        launch = calls.get(op.correlation)
        is_long_before = launch.begin > 0 if launch else first > _SECOND
        return op.start <= op.end and (op.start > 0 or not is_long_before)

    work = list(filter(has_times, profile.work))
    if not work:
        raise ProfileError("has no times for any kernel or copy: the profiler lost them. Record it again.")
    if n_lost := len(profile.work) - len(work):
        profile.notes.append(
            f"Left out, since the profiler lost their times: {counted(n_lost, 'operation')}."
        )
    profile.work = work


def _shorten_paths(profile: Profile, host_events: list[HostEvent]) -> None:
    """Any name can hold one. Python's functions are left to `call_stacks.py`."""
    shortened = cache(shorten_paths)
    for event in chain[HostEvent | DeviceEvent](profile.work, host_events):
        if event.kind != "function":
            event.name = shortened(event.name)


def _move_to_zero(profile: Profile, host_events: list[HostEvent]) -> int:
    """Returns the end of the last event."""
    origin = min(chain((op.start for op in profile.work), (event.begin for event in host_events)))
    for op in profile.work:
        op.start -= origin
        op.end -= origin
    for event in host_events:
        event.begin, event.end = event.begin - origin, max(event.begin, event.end) - origin
        if event.name.startswith("ProfilerStep#") and PROFILER_STEP.fullmatch(event.name):
            event.kind = "step"
    profile.overheads = [
        each._replace(begin=each.begin - origin, end=each.end - origin)
        for each in profile.overheads
        if each.begin <= each.end
    ]
    return max(event.end for event in chain[HostEvent | DeviceEvent](profile.work, host_events))


def _show_loading(profile: Profile, finder: WaitFinder) -> None:
    """As calls inside those that it held up."""
    for each in dict.fromkeys(chain.from_iterable(finder.overheads.values())):
        if each.thread and each.name != FULL_QUEUE:
            profile.threads[each.thread].append(HostEvent("api", each.name, each.begin, each.end))


def _run_info(profile: Profile, streams: list[Stream], name: str) -> records.RunInfo:
    gpus = Counter(gpu.name for gpu in {profile.gpus[each.id] for each in streams})
    machine = ", ".join(
        (f"{n} × " if n > 1 else "") + (gpu or "unnamed GPU") for gpu, n in sorted(gpus.items())
    )
    return records.RunInfo(
        name, "", profile.platform, machine, profile.tool, profile.date, 0, None, "", [], kind="profile"
    )


def _main_first(profile: Profile, finder: WaitFinder) -> list[ThreadId]:
    """In training, the backward pass launches most, but from a thread that only serves the main one."""

    def importance(thread: ThreadId) -> tuple[bool, bool, int, int]:
        events = profile.threads[thread]
        n_launches = sum(event in finder.launched for event in events)
        is_first_of_process = n_launches > 0 and str(thread[1]) in re.findall(
            r"\d+", profile.processes[thread[0]]
        )
        return any(event.kind == "step" for event in events), is_first_of_process, n_launches, len(events)

    by_name = sorted(profile.threads, key=lambda thread: (profile.processes[thread[0]], str(thread[1])))
    return sorted(by_name, key=importance, reverse=True)


def _groups(profile: Profile, streams: list[Stream]) -> list[str]:
    """For each stream, its GPU and its process, as far as they are needed to tell it from the others."""
    has_processes = len({each.id.process for each in streams}) > 1
    places = [
        (profile.gpus[each.id].number if has_processes else each.id.device, each.id.process)
        for each in streams
    ]
    n_processes, groups = Counter(gpu for gpu, _ in set(places)), []
    for gpu, process in places:
        words = [f"GPU {gpu}"] if len(n_processes) > 1 else []
        if n_processes[gpu] > 1:
            words.append(f"process {shorten_paths(profile.processes[process])}")
        groups.append(" ".join(words))
    return groups


def _stream_opened(stream: Stream, group: str) -> records.StreamOpened:
    only_copies = all(op.kind in ("upload", "download", "copy") for op in stream.work)
    return records.StreamOpened(
        f"stream {stream.id.number}", "copy" if only_copies else "compute", group, True
    )


def _operations(
    stream: Stream,
    table: dict[OpInfo, int],
    operators: dict[HostEvent, list[HostEvent]],
    charged: set[HostEvent | None],
) -> Iterator[Record]:
    """`table` and `charged` grow from stream to stream: a graph's one launch can put nodes on several."""
    n_known, ops, costs = len(table), [], []
    launch_times: list[tuple[int, int | None]] = []
    for number, (op, launch) in enumerate(zip(stream.work, stream.launches, strict=True)):
        around = operators.get(launch) if launch else None
        ops.append(table.setdefault(_info(op, around[-1].name if around else ""), len(table)))
        # Of a graph's nodes, only the first has the launch's cost, so that is never 0.
        costs.append(max(1, launch.end - launch.begin) if launch and launch not in charged else 0)
        charged.add(launch)
        if not launch or launch.begin != stream.enqueued[number]:
            launch_times.append((number, launch.begin if launch else None))
    yield records.OpTable(list(table)[n_known:])
    amounts = [op.amount[:2] if op.amount else (0, 0) for op in stream.work]
    yield records.Enqueued(stream.index, ops, stream.enqueued, costs, *map(list, zip(*amounts, strict=True)))
    yield records.LaunchTimes(stream.index, launch_times)


def _info(op: DeviceEvent, operator: str) -> OpInfo:
    info = OpInfo(op.kind, "", grid=op.grid, bytes=max(0, op.bytes), memory=op.memory, operator=operator)
    if op.kind == "kernel":
        name, (_, _, dtype, family, pattern) = short_name(op.name), op.amount or Amount(0, 0)
        family = family_of(op.name) if family == "small" else family
        return info._replace(
            name=name, kernel=name, family=family, full_name=op.name, dtype=dtype, pattern=pattern
        )
    if op.kind == "graph":
        return info._replace(name="a whole graph", kernel="a whole graph")
    return info._replace(name={"copy": "on the device", "memset": "memset"}.get(op.kind, ""))
