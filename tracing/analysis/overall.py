"""The figures of a whole recording, whatever it is of and however it is cut into steps."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate, count, repeat
from operator import sub
from typing import Any

from streamscope.tracing.analysis.callers import caller
from streamscope.tracing.analysis.phases import SLOW_CALL_NS
from streamscope.tracing.analysis.waits import Wait, by_place, longest_first
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Track

Figures = dict[str, Any]

_KERNELS_LISTED = 8


def overall(recording: Recording) -> Figures:
    kinds = Counter[str]()
    for track in recording.tracks:
        for index, n_runs in Counter(track.ops).items():
            kinds[recording.table[index].kind] += n_runs
    busy, idle = busy_and_idle(recording, recording.tracks)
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
            device: busy_and_idle(recording, [each for each in recording.tracks if each.device == device])[0]
            for device in devices
        },
        "max_queued": max_queued(recording),
        "waits": [_waits(recording, group) for group in by_place(recording, longest_first(recording))],
        "stream_waits": _stream_waits(recording),
        "slow_calls": [
            {"call": span.name, "caller": caller(recording, span) or None, "time_ns": span.end - span.begin}
            for span in slow_calls(recording)
        ],
        "races": [],
        "notes": recording.notes,
    }


def _work(recording: Recording, track: Track) -> list[int] | range:
    """As indices. A stream's wait for another is no work."""
    waits = {index for index in set(track.ops) if recording.table[index].kind == "wait"}
    return [i for i, op in enumerate(track.ops) if op not in waits] if waits else range(len(track.ops))


def busy_and_idle(recording: Recording, tracks: list[Track]) -> tuple[int, int]:
    """The time in which any of these streams worked; and from the first start to the last end, the rest."""
    times = sorted(
        (track.starts[i], track.ends[i])
        for track in tracks
        for i in _work(recording, track)
        if i < len(track.ends)
    )
    if not times:
        return 0, 0
    starts, ends = zip(*times, strict=True)
    ended = list(accumulate(ends, max))
    idle = sum(map(max, map(sub, starts[1:], ended), repeat(0)))
    return ended[-1] - starts[0] - idle, idle


def max_queued(recording: Recording) -> int:
    """The most operations at one time whose launch had begun, and which had not started."""
    launches, starts = list[int](), list[int]()
    for track in recording.tracks:
        for i in _work(recording, track):
            launch = track.launch_times.get(track.first + i, track.enqueued[i])
            if launch is not None and (i >= len(track.starts) or launch <= track.starts[i]):
                launches.append(launch)
                starts += track.starts[i : i + 1]
    starts.sort()
    return max(map(sub, count(1), map(bisect_left, repeat(starts), sorted(launches))), default=0)


def _waits(recording: Recording, spans: list[Span]) -> Figures:
    waits = [Wait(recording, span) for span in spans]
    longest, meanwhile = waits[0], Counter[str]()
    for wait in waits:
        meanwhile.update(wait.meanwhile)
    return {
        "call": longest.span.name,
        "where": longest.where,
        "count": len(waits),
        "time_ns": sum(wait.duration for wait in waits),
        "queue_ns": sum(wait.split.queue for wait in waits),
        "moving_ns": sum(wait.split.moving for wait in waits),
        "not_in_file_ns": sum(wait.unexplained for wait in waits),
        "inferred": sum(span.is_inferred for span in spans),
        "kernels_ns": dict(meanwhile.most_common(_KERNELS_LISTED)),
        "cause": longest.cause.reason,
        "remedy": longest.cause.remedy or None,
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
    """A call of CUDA that took long, and yet waited for nothing."""
    return span.kind in ("api", "launch") and span.begin + SLOW_CALL_NS <= span.end < NEVER


def slow_calls(recording: Recording) -> list[Span]:
    """Longest first."""
    slow = {span for thread in recording.threads for span in thread.spans if span and is_slow_call(span)}
    outermost = [span for span in slow if not any(each.awaited or each in slow for each in span.stack[:-1])]
    return sorted(outermost, key=lambda span: (span.begin - span.end, span.begin))
