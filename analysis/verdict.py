"""One sentence on what limits a run, from its figures alone."""

from collections import Counter

from streamscope.analysis import breakdown as causes
from streamscope.analysis.breakdown import Breakdown, by_kernel
from streamscope.analysis.intervals import WORTH_SAYING
from streamscope.common.units import counted, duration
from streamscope.tracing.records import TIMED_AS_ONE, RunInfo

BUSY_ENOUGH = 0.75
_OVERLAP_WORTH_NAMING = 1.15


def verdict(b: Breakdown, info: RunInfo) -> str:
    if info.device == "interpreter":
        reason = "it has no queue, so each launch does its own work, in Python"
        return f"The interpreter limits this run: {reason}."
    if not b.times:
        return "No operation finished, so nothing can be said."
    # Only the time in which the device surely worked counts, and not the time that tracing added.
    is_device_bound = b.least_busy >= BUSY_ENOUGH * max(1, b.duration - b.in_tracing)
    sentence = _device_bound(b, info) if is_device_bound else _host_bound(b)
    if b.share(b.in_tracing) > WORTH_SAYING:
        sentence += f"; tracing itself takes about {b.share(b.in_tracing):.0%} of the time"
    if n_wrong := sum(b.reads.values()) - b.reads.get("fresh", 0):
        sentence += f"; without the wait, {n_wrong} of {counted(sum(b.reads.values()), 'read')} went wrong"
    return sentence.replace("this run", "the prompt" if b.n_tokens > b.n_steps else "this run") + "."


def _device_bound(b: Breakdown, info: RunInfo) -> str:
    ((kernel, time),) = by_kernel(b.times).most_common(1)
    time = max(1, time)
    bandwidth, flops = by_kernel(b.bytes)[kernel] / time, by_kernel(b.flops)[kernel] / time
    if flops > 4 * bandwidth:  # it uses each byte many times, so memory is not the limit
        speed = f"computes at {flops:,.0f} GFLOP/s"
    else:
        speed = f"reads memory at {bandwidth:,.1f} GB/s"
        if info.bandwidth:
            speed += f"{' of' if bandwidth <= info.bandwidth else ', above'} a measured {info.bandwidth:,.1f}"
    busy = f"{b.share(b.busy):.0%}"
    if b.busy_is_upper_bound:
        busy = f"{b.share(b.least_busy):.0%} to {busy}"
    where = f"{time / max(1, sum(b.times.values())):.0%} of that in {kernel}, which"
    if kernel == TIMED_AS_ONE:
        where = "and in its kernels it"
    sentence = f"The device limits this run: it is busy {busy} of the time, {where} {speed}"
    stages = b.stages.values()
    if (n := len(stages)) < 2:
        return sentence
    if (at_once := sum(stages) / max(1, b.busy)) >= _OVERLAP_WORTH_NAMING:
        return f"{sentence}; micro-batches keep {at_once:.1f} of its {n} stages working at once"
    return f"{sentence}; its {n} stages only take turns, since each needs the result of the one before"


def _host_bound(b: Breakdown) -> str:
    at_least, at_most = ("at least ", "at most ") if b.busy_is_upper_bound else ("", "")
    idle = f"the device is idle {at_least}{1 - b.share(b.busy):.0%} of the time"
    if b.in_launches > b.duration - b.busy:  # that figure would say little
        idle = "the device keeps running out of work"
    times = Counter(b.idle) + Counter({causes.LAUNCHING: b.in_launches})
    cause = max(
        sorted(times.keys() - {causes.TRACING}), key=times.__getitem__, default=causes.BETWEEN_OPERATIONS
    )
    n_waits = sum(b.n_waits.values()) // b.n_steps
    if n_waits > 8 and n_waits >= b.n_launches // b.n_steps:
        runs_dry = f"the queue runs dry {n_waits:,} times a token"
        return f"Waiting after every launch limits this run: {runs_dry}, and {idle}"
    if cause == causes.WORKING:
        return f"The host's other work limits this run: it outlasts the queued kernels, so {idle}"
    if cause == causes.LAUNCHING:
        cost, run = b.phases["enqueue"] / max(1, b.n_launches), b.busy / max(1, b.n_launches)
        return (
            f"Launching limits this run: the host spends {duration(cost)} on a launch that gives the device "
            f"{at_most}{duration(run)} of work, so {idle}"
        )
    if cause in (causes.BETWEEN_OPERATIONS, causes.BETWEEN_STREAMS):
        return f"Starting operations limits this run: {idle}, mostly {cause}"
    return f"The trip through the host limits this run: {idle}, mostly while {cause}"
