"""The headline figures of some steps. Far cheaper than a breakdown, so a screen can ask on every frame."""

from bisect import bisect_left
from typing import NamedTuple

from streamscope.tracing.steps import Step


class Rates(NamedTuple):
    tokens_per_s: float
    bandwidth: float  # GB/s
    busy: float  # the share of the time; streams that overlap can only fill it
    launches: float  # for each step
    operations: float


def rates(first: Step, last: Step) -> Rates:
    recording, begin, end = first.recording, first.begin, last.end
    n_steps, duration = last.number - first.number + 1, max(1, end - begin)
    n_bytes = busy = n_launches = n_ops = n_results = 0
    for stream, track in enumerate(recording.tracks):
        finished = range(bisect_left(track.ends, begin), bisect_left(track.ends, end))
        if finished:
            middle = next(recording.ops(stream, i := finished[len(finished) // 2], i + 1))
            ops = track.ops[finished.start : finished.stop]
            sizes = {op: middle._replace(info=recording.table[op]).bytes for op in set(ops)}
            n_bytes += sum(map(sizes.__getitem__, ops))
            n_results += sum(ops.count(op) for op in sizes if recording.table[op].kind == "download")
            busy += track.busy_until(end) - track.busy_until(begin)
        costs = track.costs[bisect_left(track.enqueued, begin) : bisect_left(track.enqueued, end)]
        n_launches, n_ops = n_launches + len(costs) - costs.count(0), n_ops + len(costs)
    n_tokens = first.n_prompt_tokens or n_results  # a host that does not wait can count faster than that
    return Rates(
        n_tokens * 1e9 / duration,
        n_bytes / duration,
        min(1, busy / duration),
        n_launches / n_steps,
        n_ops / n_steps,
    )
