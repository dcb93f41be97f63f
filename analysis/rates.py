"""The headline figures of some steps. Far cheaper than a breakdown, so a screen can ask on every frame."""

from bisect import bisect_left
from collections import Counter
from itertools import compress
from typing import NamedTuple

from streamscope.analysis.intervals import WORTH_SAYING, event_part, launch_part
from streamscope.analysis.steps import Step


class Rates(NamedTuple):
    tokens_per_s: float
    bandwidth: float  # GB/s
    busy: float  # the share of the time; with streams that overlap, at most 1
    busy_is_upper_bound: bool
    launches: float  # for each step
    operations: float


def rates(first: Step, last: Step) -> Rates:
    recording, begin, end = first.recording, first.begin, last.end
    n_steps, duration = last.number - first.number + 1, max(1, end - begin)
    n_bytes = busy = n_launches = n_ops = n_results = unsure = 0
    for stream, track in enumerate(recording.tracks):
        finished = range(bisect_left(track.ends, begin), bisect_left(track.ends, end))
        if finished:
            position = recording.op(stream, finished[len(finished) // 2]).position
            for index, n_runs in Counter(track.ops[finished.start : finished.stop]).items():
                info = recording.table[index]
                n_bytes += n_runs * (info.bytes + position * info.bytes_per_position)
                n_results += n_runs if info.kind == "download" else 0
            n_bytes += sum(track.more_bytes[finished.start : finished.stop])
            busy += track.busy_until(end) - track.busy_until(begin)
        enqueued = slice(bisect_left(track.enqueued, begin), bisect_left(track.enqueued, end))
        n_ops += sum(recording.table[index].n_kernels for index in track.ops[enqueued])
        launched = compress(track.ops[enqueued], track.costs[enqueued])
        n_launches += sum(recording.table[index].n_launches * n for index, n in Counter(launched).items())
    if recording.info and recording.info.event_cost:
        unsure = sum(
            launch_part(recording, op) + event_part(recording, op) for op in recording.ops_running(begin, end)
        )
    # Not the steps: a host that does not wait runs ahead of the results.
    n_tokens = first.n_prompt_tokens or n_results
    if (recording.guesses or recording.is_server) and not first.n_prompt_tokens:
        n_tokens = len(recording.tokens.between(begin, end))
    return Rates(
        tokens_per_s=n_tokens * 1e9 / duration,
        bandwidth=n_bytes / duration,
        busy=min(1, busy / duration),
        busy_is_upper_bound=unsure > WORTH_SAYING * duration,
        launches=n_launches / n_steps,
        operations=n_ops / n_steps,
    )
