"""The machine that made a recording, for `simulation.py`: its own durations, and its usual latencies."""

from bisect import bisect_left
from statistics import fmean, median

from streamscope.analysis.simulation import GPU, Latencies, Machine
from streamscope.analysis.waits import Wait
from streamscope.tracing.host_thread import during
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Track

_FEWEST_FOR_A_RULE, _MOST_SAMPLES = 4, 4000
_LONGEST_LATENCY = 1_000_000  # a longer gap has some other cause, which the simulation does not know
_TIME_SLICE = 10_000_000


def as_recorded(recording: Recording, begin: int = 0, end: int = NEVER) -> Machine:
    """Only for what was launched in [begin, end)."""
    durations = []
    for track in recording.tracks:
        first, last = (
            bisect_left(track.enqueued, begin),
            min(bisect_left(track.enqueued, end), len(track.ends)),
        )
        durations.append([0] * first + [_duration(recording, track, i) for i in range(first, last)])
    latencies = GPU if recording.predicted_for else _latencies(recording, begin, end)
    return Machine(durations, [int] * len(recording.threads), latencies, bool(recording.predicted_for))


def _duration(recording: Recording, track: Track, i: int) -> int:
    """Without what it overlaps with the one before. A wait for an event is no work."""
    start = max(track.starts[i], track.ends[i - 1] if i else 0)
    return 0 if recording.table[track.ops[i]].kind == "wait" else max(0, track.ends[i] - start)


def _latencies(recording: Recording, begin: int, end: int) -> Latencies:
    to_start, between = list[int](), list[int]()
    for stream, track in enumerate(recording.tracks):
        last, returns = min(bisect_left(track.enqueued, end), len(track.ends)), 0
        for i in range(max(bisect_left(track.enqueued, begin), last - _MOST_SAMPLES), last):
            returns = max(returns, track.enqueued[i] + track.costs[i])
            if (stream, track.first + i + 1) in recording.dependencies or not i:
                continue
            if returns < track.ends[i - 1]:
                between.append(track.starts[i] - track.ends[i - 1])
            elif track.costs[i]:
                to_start.append(track.starts[i] - returns)
    spans = [span for thread in recording.threads for span in during(thread.waits, begin, end)]
    waits = [Wait(recording, span) for span in spans[-_MOST_SAMPLES:] if span.kind != "queue full"]
    to_wake = [wait.end - wait.last.end for wait in waits if wait.last and wait.last.end <= wait.end]
    to_return = [wait.duration for wait in waits if not wait.last]
    samples = zip([to_start, between, to_wake, to_return], GPU, strict=True)
    return Latencies(*(_usual(each or [usual]) for each, usual in samples))


def _usual(samples: list[int]) -> int:
    """On `cpu`, the rule can be that a worker thread has to wait for a core, for up to a time slice."""
    is_rule = len(samples) >= _FEWEST_FOR_A_RULE and median(samples) < _TIME_SLICE
    longest = max(_LONGEST_LATENCY, 2 * median(samples) if is_rule else 0)
    return max(0, round(fmean(min(each, longest) for each in samples)))
