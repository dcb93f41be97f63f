"""The figures of a whole recording, whatever it is of and however it is cut into steps."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, count, repeat
from operator import sub
from typing import Any

from streamscope.analysis.callers import caller
from streamscope.analysis.phases import SLOW_CALL_NS
from streamscope.analysis.waits import Wait, WaitPlace, by_place, latest_in_loop, longest_first
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import LOADS_CODE, Race
from streamscope.tracing.track import NEVER, Track

Figures = dict[str, Any]

_KERNELS_LISTED = 8


def overall(recording: Recording, in_steps: Mapping[WaitPlace, Figures] = {}, until: int = NEVER) -> Figures:
    """`in_steps` says what each wait is to a steady step. With `until`, all is of what had ended by then."""
    kinds, work = Counter[str](), {track: _work(recording, track, until) for track in recording.tracks}
    for track, indices in work.items():
        for index, n_runs in Counter(map(track.ops.__getitem__, indices)).items():
            info = recording.table[index]
            kinds["kernel" if info.n_kernels > 1 else info.kind] += n_runs * info.n_kernels
    busy, idle = _busy_and_idle(work)
    waits = [span for span in longest_first(recording) if until == NEVER or span.end < until]
    places = [_waits(recording, group, in_steps) for group in by_place(recording, waits)]
    devices = dict.fromkeys(track.device for track in recording.tracks if track.device)
    return {
        "kernels": kinds["kernel"],
        "copies": kinds["upload"] + kinds["download"] + kinds["copy"],
        "memsets": kinds["memset"],
        "without_launch": sum([*track.launch_times.values()].count(None) for track in recording.tracks),
        "streams": len(recording.tracks),
        "threads": len(recording.threads),
        "busy_ns": busy,
        "idle_ns": idle,
        "devices_busy_ns": {
            device: _busy_and_idle({track: each for track, each in work.items() if track.device == device})[0]
            for device in devices
        },
        "max_queued": _max_queued(work),
        "waits": sorted(places, key=lambda place: -(place["gain_ns"] or 0)),
        "stream_waits": _stream_waits(recording),
        "slow_calls": [
            {
                "call": span.name,
                "caller": caller(recording, span) or None,
                "time_ns": span.end - span.begin,
                "loading_ns": time_loading(recording, span),
            }
            for span in slow_calls(recording)
        ],
        "races": [_race(race) for race in recording.races if not race.is_warning],
        "warnings": [_race(race) for race in recording.races if race.is_warning],
        "notes": recording.notes,
        "unchecked": recording.unchecked,
    }


def _race(race: Race) -> Figures:
    return {"first": race.first, "second": race.second, "message": race.message, "at_ns": race.time}


def _work(recording: Recording, track: Track, until: int) -> Sequence[int]:
    """As indices. A stream's wait for another is no work."""
    indices = range(len(track.ops) if until == NEVER else bisect_right(track.ends, until))
    waits = {index for index in set(track.ops) if recording.table[index].kind == "wait"}
    return [i for i in indices if track.ops[i] not in waits] if waits else indices


def _busy_and_idle(work: dict[Track, Sequence[int]]) -> tuple[int, int]:
    """The time in which any of these streams worked; and from the first start to the last end, the rest."""
    times = sorted(
        (track.starts[i], track.ends[i]) for track, each in work.items() for i in each if i < len(track.ends)
    )
    if not times:
        return 0, 0
    starts, ends = zip(*times, strict=True)
    ended = list(accumulate(ends, max))
    idle = sum(map(max, map(sub, starts[1:], ended), repeat(0)))
    return ended[-1] - starts[0] - idle, idle


def _max_queued(work: dict[Track, Sequence[int]]) -> int:
    """The most operations at one time whose launch had begun, and which had not started."""
    launches, starts = list[int](), list[int]()
    for track, indices in work.items():
        for i in indices:
            launch = track.launch_times.get(track.first + i, track.enqueued[i])
            if launch is not None and (i >= len(track.starts) or launch <= track.starts[i]):
                launches.append(launch)
                starts += track.starts[i : i + 1]
    starts.sort()
    return max(map(sub, count(1), map(bisect_left, repeat(starts), sorted(launches))), default=0)


def _waits(recording: Recording, spans: list[Span], in_steps: Mapping[WaitPlace, Figures]) -> Figures:
    waits = [Wait(recording, span) for span in spans]
    longest, meanwhile = waits[0], Counter[str]()
    for wait in waits:
        meanwhile.update(wait.meanwhile)
    return {
        "call": longest.span.name,
        "where": longest.where,
        "library": longest.library,
        "count": len(waits),
        **{"per_step": 0, "blocked_ns": None, "gain_ns": None} | in_steps.get(longest.place, {}),
        "time_ns": sum(wait.duration for wait in waits),
        "queue_ns": sum(wait.split.queue for wait in waits),
        "moving_ns": sum(wait.split.moving for wait in waits),
        "not_in_file_ns": sum(wait.unexplained for wait in waits),
        "inferred": sum(span.is_inferred for span in spans),
        "kernels_ns": dict(meanwhile.most_common(_KERNELS_LISTED)),
        "cause": longest.reason,
        "remedy": latest_in_loop(waits).cause.remedy or None,
        "longest": {
            "at_ns": longest.span.begin,
            "time_ns": longest.duration,
            "queue_ns": longest.split.queue,
            "moving_ns": longest.split.moving,
            "bytes": longest.copy.bytes if longest.copy else None,
            "for": longest.target(),
            "caller": longest.caller or None,
            "stack": [
                f"{each.name} ({each.source})" if each.source else each.name for each in longest.span.stack
            ],
        },
    }


def _stream_waits(recording: Recording) -> list[Figures]:
    tracks = recording.tracks
    pairs = Counter(
        (tracks[waiter.stream].title, tracks[awaited.stream].title)
        for waiter, awaited in recording.dependencies.items()
        if max(waiter.stream, awaited.stream) < len(tracks)
    )
    return [{"stream": waiter, "for": awaited, "count": n} for (waiter, awaited), n in pairs.most_common()]


def is_slow_call(span: Span) -> bool:
    """A call of CUDA that took long, and yet did not wait for the device."""
    return span.kind in ("api", "launch") and span.begin + SLOW_CALL_NS <= span.end < NEVER


def time_loading(recording: Recording, span: Span) -> int:
    """How much of a call the driver says that it spent on loading code."""
    inside = recording.threads[span.thread].spans_begun(span.begin, span.end)
    loading = {each for each in inside if each.kind == "api" and LOADS_CODE.search(each.name)}
    return sum(each.end - each.begin for each in loading if each.parent not in loading)


def slow_calls(recording: Recording) -> list[Span]:
    """Longest first."""
    slow = {span for thread in recording.threads for span in thread.spans if span and is_slow_call(span)}
    slow -= {parent for thread in recording.threads for wait in thread.waits for parent in wait.stack}
    outermost = [span for span in slow if not any(each.awaited or each in slow for each in span.stack[:-1])]
    return sorted(outermost, key=lambda span: (span.begin - span.end, span.begin))
