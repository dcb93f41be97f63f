"""Makes our own records from a profile's events."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain

from streamscope.common.units import counted
from streamscope.tracing import records
from streamscope.tracing.profiles import gaps
from streamscope.tracing.profiles.call_stacks import nest
from streamscope.tracing.profiles.events import DeviceEvent, HostEvent, Profile, ProfileError, ThreadId
from streamscope.tracing.profiles.kernel_names import family_of, short_name
from streamscope.tracing.profiles.steps import PROFILER_STEP, find_steps
from streamscope.tracing.profiles.streams import ApiCalls, Stream, sort_into_streams
from streamscope.tracing.profiles.waits import WaitFinder
from streamscope.tracing.records import LARGEST_NUMBER, Call, OpInfo, Record

_CALLS_AT_ONCE = 10_000
_SECOND = 10**9


def to_records(profile: Profile, name: str) -> Iterator[Record | float]:
    """The records; and between them, the share that is done."""
    _drop_calls_without_times(profile)
    host_events = list(chain.from_iterable(profile.threads.values()))
    api_events = [event for event in host_events if event.kind == "api"]
    calls = ApiCalls(api_events)
    _drop_work_without_times(profile, calls, host_events)
    end = _move_to_zero(profile, host_events)
    yield 0.1
    streams = sort_into_streams(profile.work, calls)
    finder = WaitFinder(profile, streams, calls)
    yield 0.2
    waits = {event: wait for event in api_events if (wait := finder.as_wait(event))}
    plain_call = cache(lambda name, is_launch: Call(name, kind="launch" if is_launch else "api"))

    def api_call(event: HostEvent) -> Call:
        # A profile can end before a launch's work has run.
        is_launch = event in finder.launched or "Launch" in event.name
        return waits.get(event) or plain_call(event.name, is_launch)

    yield _run_info(profile, streams, name)
    threads = _main_first(profile, finder)
    operators: dict[HostEvent, str] = {}
    n_done = 0
    for number, thread in enumerate(threads):
        yield records.ThreadOpened(f"thread {thread[1]}")
        nested = nest(profile.threads[thread], api_call)
        operators |= nested.operators
        for i in range(0, len(nested.times), _CALLS_AT_ONCE):
            yield records.Calls(
                nested.times[i : i + _CALLS_AT_ONCE], nested.calls[i : i + _CALLS_AT_ONCE], number
            )
            yield 0.3 + 0.55 * (n_done + i / 2) / len(host_events)
        n_done += len(profile.threads[thread])

    error, table, charged = gaps.clock_error(streams, waits), dict[OpInfo, int](), set[HostEvent | None]()
    for stream in streams:
        yield _stream_opened(stream, streams)
        yield from _operations(stream, table, operators, charged)
        yield records.Finished(
            stream.index, [time for op in stream.work for time in (op.start, op.end)], error
        )
        yield 0.85 + 0.1 * stream.index / len(streams)
    yield from finder.dependencies()
    unexplained = gaps.unexplained(streams, waits, end)
    yield from unexplained
    yield from map(records.Note, [*profile.notes, *gaps.notes(streams, waits, unexplained, error)])
    yield from _steps(profile.threads[threads[0]] if threads else [], streams, waits)
    yield records.Stopped(
        end + 1, "stopped"
    )  # so that the last step holds an event of no duration at its end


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
    profile.full_queues = [(begin - origin, end - origin) for begin, end in profile.full_queues]
    end = max(event.end for event in chain[HostEvent | DeviceEvent](profile.work, host_events))
    if end + 1 >= LARGEST_NUMBER:
        raise ProfileError("is damaged: its times are decades apart. Record it again.")
    return end


def _run_info(profile: Profile, streams: list[Stream], name: str) -> records.RunInfo:
    # ROCm numbers its GPUs in two ways, which does not matter if they are all alike.
    only_model = next(iter(profile.gpus.values())) if len(set(profile.gpus.values())) == 1 else ""
    gpus = Counter(profile.gpus.get(device, only_model) for device in {each.id.device for each in streams})
    machine = ", ".join(f"{n} × " * (n > 1) + (gpu or "unnamed GPU") for gpu, n in sorted(gpus.items()))
    return records.RunInfo(
        name, "", profile.platform, machine, profile.tool, profile.date, 0, None, "", [], kind="profile"
    )


def _main_first(profile: Profile, finder: WaitFinder) -> list[ThreadId]:
    """In training, the backward pass launches most, but from a thread that only serves the main one."""

    def importance(thread: ThreadId) -> tuple[bool, bool, int, int]:
        events = profile.threads[thread]
        n_launches = sum(event in finder.launched for event in events)
        is_first_of_process = n_launches > 0 and str(thread[0]) == str(thread[1])
        return any(event.kind == "step" for event in events), is_first_of_process, n_launches, len(events)

    return sorted(sorted(profile.threads, key=str), key=importance, reverse=True)


def _stream_opened(stream: Stream, streams: list[Stream]) -> records.StreamOpened:
    process, device, number = stream.id
    group = [f"GPU {device}"] * any(each.id.device != device for each in streams)
    if any(each.id.device == device and each.id.process != process for each in streams):
        group.append(f"process {process}")
    only_copies = all(op.kind in ("upload", "download", "copy") for op in stream.work)
    return records.StreamOpened(
        f"stream {number}", "copy" if only_copies else "compute", " ".join(group), True
    )


def _operations(
    stream: Stream, table: dict[OpInfo, int], operators: dict[HostEvent, str], charged: set[HostEvent | None]
) -> Iterator[Record]:
    """`table` and `charged` grow from stream to stream: a graph's one launch can put nodes on several."""
    n_known, ops, costs = len(table), [], []
    launch_times: list[tuple[int, int | None]] = []
    for number, (op, launch) in enumerate(zip(stream.work, stream.launches, strict=True)):
        ops.append(table.setdefault(_info(op, operators.get(launch, "") if launch else ""), len(table)))
        # Of a graph's nodes, only the first has the launch's cost, so that is never 0.
        costs.append(max(1, launch.end - launch.begin) if launch and launch not in charged else 0)
        charged.add(launch)
        if not launch or launch.begin != stream.enqueued[number]:
            launch_times.append((number, launch.begin if launch else None))
    yield records.OpTable(list(table)[n_known:])
    yield records.Enqueued(stream.index, ops, stream.enqueued, costs)
    yield records.LaunchTimes(stream.index, launch_times)


def _info(op: DeviceEvent, operator: str) -> OpInfo:
    info = OpInfo(op.kind, "", grid=op.grid, bytes=max(0, op.bytes), memory=op.memory, operator=operator)
    if op.kind == "kernel":
        name = short_name(op.name)
        return info._replace(name=name, kernel=name, family=family_of(op.name), full_name=op.name)
    if op.kind == "graph":
        return info._replace(name="a whole graph", kernel="a whole graph")
    return info._replace(name={"copy": "on the device", "memset": "memset"}.get(op.kind, ""))


def _steps(
    main_thread: list[HostEvent], streams: list[Stream], waits: dict[HostEvent, Call]
) -> list[records.StepBegan]:
    launches = sorted(call.begin for call in {call for stream in streams for call in stream.launches if call})
    begun = [*launches, *(call.begin for call in waits)]
    first = min([*begun, *(stream.work[0].start for stream in streams)])
    own_waits = [event for event in main_thread if event in waits and waits[event].kind != "queue full"]
    return find_steps(
        [event for event in main_thread if event.kind in ("step", "annotation")],
        launches,
        sorted(own_waits, key=lambda event: event.begin),
        range(first, max(begun, default=first) + 1),
    )
