"""A simulation's result as a recording, which the screen and the report read like any other."""

from collections.abc import Iterator
from heapq import merge
from itertools import accumulate, chain
from operator import itemgetter

from msgspec.structs import replace

from streamscope.analysis.host_order import host_order
from streamscope.analysis.simulation import QUEUE_LIMIT, Machine, Simulation
from streamscope.tracing import records
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Call, Place, Record

_UNTIMED = """status failure cut_because is_held first_step table code dependencies sources excerpts ok_places
    _unchecked"""
_OF_THE_HOST = (
    "steps switches loops questions passes reads tokens guesses discards holds printed moves blocks"
)


def retimed(recording: Recording, machine: Machine) -> Recording:
    """The same steps, calls and operations, at the times that they would have on that machine."""
    simulation, result = Simulation(recording, machine, host_order(recording)), Recording()
    time_of = simulation.threads[0].time_of
    vars(result).update({name: getattr(recording, name) for name in _UNTIMED.split()})
    result.info, result.notes = recording.info and replace(recording.info), [*recording.notes]
    result.fault = recording.fault and replace(recording.fault, time=time_of(recording.fault.time))
    for race in recording.races:
        result.add(replace(race, first_time=time_of(race.first_time), time=time_of(race.time)))
    result.extend(
        replace(each, time=time_of(each.time) + 1) for each in recording.stops
    )  # after the last token
    for each in recording.arrivals:
        result.add(replace(each, time=time_of(each.time), since=time_of(each.since)))
    for name in _OF_THE_HOST.split():
        result.extend(replace(each, time=time_of(each.time)) for each in getattr(recording, name))
    # A server's helpers launch nothing, so nothing says when they would work.
    for number, thread in enumerate([recording.host] if recording.is_server else recording.threads):
        result.add(records.ThreadOpened(thread.name))
        result.add(_calls(recording, simulation, number))
    for number, track in enumerate(recording.tracks):
        result.extend(_stream(recording, simulation, number))
        result.tracks[number].first = track.first
    result.horizon = time_of(recording.horizon)
    result.complete()
    return result


def _stream(recording: Recording, simulation: Simulation, number: int) -> Iterator[Record]:
    track, stream = recording.tracks[number], simulation.streams[number]
    n = len(stream.ends)
    more = (
        [*each[:n], *[0] * (n - len(each))] if each else [] for each in (track.more_bytes, track.more_flops)
    )
    yield records.StreamOpened(track.name, track.kind, track.device)
    yield records.Enqueued(number, track.ops[:n].tolist(), stream.enqueued, stream.costs, *more)
    yield records.Finished(number, [*chain.from_iterable(zip(stream.starts, stream.ends, strict=True))])
    yield records.LaunchTimes(number, [(i, None) for i, time in track.launch_times.items() if time is None])


def _calls(recording: Recording, simulation: Simulation, number: int) -> records.Calls:
    """The queue is now full at other launches than before."""
    full: list[tuple[int, int, Call | None]] = []
    for launch, i, begin, end in simulation.full_queues:
        if launch.thread == number:
            place = Place(launch.stream, recording.tracks[launch.stream].first + i + 1 - QUEUE_LIMIT)
            full += [
                (launch.time, begin, Call("queue full", None, (place,), "queue full")),
                (launch.time, end, None),
            ]
    time_of = simulation.threads[number].time_of
    own = ((time, time_of(time), call) for time, call in _recorded_calls(recording, number))
    calls = list(merge(full, own, key=itemgetter(0)))
    return records.Calls([*accumulate(map(itemgetter(1), calls), max)], [*map(itemgetter(2), calls)], number)


def _recorded_calls(recording: Recording, number: int) -> Iterator[tuple[int, Call | None]]:
    thread, entered = recording.threads[number], list[Span]()
    for time, span in zip(thread.times, thread.spans, strict=True):
        if entered and span is entered[-1].parent:
            if entered.pop().name != "queue full":
                yield time, None
            continue
        # If older calls were forgotten, the first that is left may be inside several.
        for each in [] if not span else [span] if entered else span.stack:
            entered.append(each)
            call = Call(
                each.name, each.line, each.awaited, each.kind, each.source, each.is_inferred, each.library
            )
            if each.name != "queue full":
                yield time, call._replace(awaited=(), kind="launch") if each.kind == "queue full" else call
