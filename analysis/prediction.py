"""A run as it would go on another card: the card's durations, and the time of a host that launches on it.

The host keeps its own work, and pays CUDA's price for each launch in place of this CPU's.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, count, pairwise

from msgspec.structs import replace

from streamscope.analysis.cards import card_named, duration_on, share_without_shapes
from streamscope.analysis.host_order import Launch, host_order
from streamscope.analysis.retiming import retimed
from streamscope.analysis.simulation import GPU, HostClock, Machine, Simulation
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import MODELLED, Note, OpInfo
from streamscope.tracing.track import NEVER

# What a launch takes the host, in ns. The comments give the medians of real profiles, which slow a host down.
_OPERATOR, _LIBRARY_OPERATOR = 10_000, 25_000  # 11 to 18 µs, and 43 to 66 if cuBLAS or cuDNN picks a kernel
_FURTHER_KERNEL = 4_000  # of the same operator. cudaLaunchKernel alone: 3 to 9 µs
_COPY = 12_000  # cudaMemcpyAsync alone: 6 to 14 µs
_BOUND_TRITON = 9_000  # as our Llama launches. The driver's call: 4 to 8 µs, and the rest is Python
_TRITON = _BOUND_TRITON + 12_000  # `kernel[grid](...)` first looks at its arguments, to find compiled code
_GRAPH, _GRAPH_NODE = 20_000, 100  # a small graph: 13 to 31 µs
_EVENT = 3_000  # to record it, and to make a stream wait for it: 1 to 3 µs each
_COLD_SLOWDOWN, _MOST_FOR_COLD = 4, 200_000  # a token's calls took 810 µs, and 180 with no kernel between
_HOST_RANGE = 0.5, 1.5  # hosts differ, and so does what a profiler adds
_WITH_WORKERS = "_MultiProcessingDataLoaderIter"  # in the name of a DataLoader's own range
_MOST_UNKNOWN, _UNKNOWN_WORTH_SAYING = 0.5, 0.02  # of the kernels' time


def predicted(recording: Recording, card_name: str) -> Recording:
    card, info = card_named(card_name), recording.info
    check_predictable(recording, card_name)
    assert info
    durations = [
        [duration_on(card, op, info.dtype) for op in recording.ops(stream, 0, len(track.ends))]
        for stream, track in enumerate(recording.tracks)
    ]
    has_real_host = info.kind == "profile" or info.device == "cuda"
    clocks: list[HostClock] = (
        [int] * len(recording.threads) if has_real_host else _host_clocks(recording, durations)
    )
    result = retimed(recording, Machine(durations, clocks, GPU, True))

    # What was measured on this machine must not appear beside the predicted times.
    result.info = replace(info, device="cuda", machine=card.title, bandwidth=None, timing="", event_cost=None)
    result.info.modelled, result.info.predicted_for = [], card.name
    result.info.host_range = (1, 1) if has_real_host else _HOST_RANGE
    result.switches[:] = [replace(each, device=card.title) for each in result.switches]
    result.notes = [each for each in result.notes if not each.startswith(MODELLED)]
    if info.kind == "profile":
        result.add(Note("The host's own times are those of the profile, with what the profiler added."))
    if share_without_shapes(recording) > _UNKNOWN_WORTH_SAYING:
        result.add(Note("The bytes and FLOP of some kernels are not known, so their times are only guesses."))
    return result


def check_predictable(recording: Recording, card_name: str) -> None:
    if refusal := _refusal(recording):
        raise ValueError(f"no prediction for {card_name}: {refusal}.")


def _refusal(recording: Recording) -> str:
    if recording.predicted_for:
        return f"this run is already a prediction, for {recording.predicted_for}"
    if not recording.info or not any(track.ends for track in recording.tracks):
        return "nothing ran on the device"
    if recording.kind == "script" and not any(thread.own for thread in recording.threads):
        return "an older streamscope made this recording, without the script's own times. Record it again"
    if recording.kind == "profile" and recording.info.device == "cpu":
        return "this profile has the times of our emulation. Use streamscope run --gpu on the script"
    if (unknown := share_without_shapes(recording)) == 1 and recording.kind == "profile":
        return "this profile has no shapes. Record it with torch.profiler's record_shapes=True"
    kernels = "such as collectives, compiled code and custom operators"
    return f"we cannot model {unknown:.0%} of its kernels' time, {kernels}" if unknown > _MOST_UNKNOWN else ""


# The host


def _host_clocks(recording: Recording, durations: list[list[int]]) -> list[HostClock]:
    actions, threads = host_order(recording), recording.threads
    launches = [each for each in actions if isinstance(each, Launch)]
    costs: list[list[tuple[int, int]]] = [[] for _ in threads]
    for launch, cost in zip(launches, _launch_costs(recording, launches), strict=True):
        costs[launch.thread].append((launch.time, cost))
    if recording.kind == "model":
        return [_clock(*_python_of_our_loop(recording, launches), each) for each in costs]
    clocks = [_clock(each.times, each.own, its) for each, its in zip(threads, costs, strict=True)]
    # A DataLoader's workers go on between two batches, so the script waits only for the rest of their time.
    for n, thread in enumerate(threads):
        if loads := [each for each in thread.marks if _WITH_WORKERS in each.name and each.end != NEVER]:
            time_of = Simulation(recording, Machine(durations, clocks, GPU, True), actions).threads[n].time_of
            own = list(thread.own)
            for last, load in pairwise(loads):
                if (i := bisect_left(thread.times, load.end)) < len(own):
                    own[i] = max(0, own[i] - (time_of(load.begin) - time_of(last.end)))
            clocks[n] = _clock(thread.times, own, costs[n])
    return clocks


def _clock(times: Sequence[int], own: Iterable[int], launches: list[tuple[int, int]]) -> HostClock:
    """`own` is the host's own work that leads up to each time. Each launch has a time and a cost."""
    used = [*accumulate(own)]
    launched, paid = [time for time, _ in launches], [0, *accumulate(cost for _, cost in launches)]

    def clock(time: int) -> int:
        n = bisect_right(times, time, hi=len(used))
        total = used[n - 1] if n else 0
        if 0 < n < len(used):
            total += (used[n] - total) * (time - times[n - 1]) // (times[n] - times[n - 1])
        return total + paid[bisect_left(launched, time)]

    return clock


def _python_of_our_loop(recording: Recording, launches: list[Launch]) -> tuple[list[int], list[int]]:
    """It would run beside a GPU too, but faster: here the kernels have just emptied the host's caches."""
    cuts = [(each.time, each.returns) for each in launches if each.cost]
    cuts += recording.collections_in(0, recording.horizon)
    cuts += [(time, time) for time in (*recording.host.times, recording.horizon)]
    times, own = [0], [0]
    for begin, end in sorted(cuts):
        measured = max(0, begin - times[-1])
        own += max(measured // _COLD_SLOWDOWN, measured - _MOST_FOR_COLD), 0
        times += max(begin, times[-1]), max(end, times[-1])
    return times, own


def _launch_costs(recording: Recording, launches: list[Launch]) -> list[int]:
    # The quickest launch that was measured is little more than what `--launch-cost` added to each.
    settings, added = [recording.switches.count_at(each.time) for each in launches], dict[int, int]()
    for setting, launch in zip(settings, launches, strict=True):
        if launch.cost and recording.kind == "model":
            added[setting] = min(launch.cost, added.get(setting, launch.cost))
    costs, indices = [], [count() for _ in recording.tracks]
    for setting, launch in zip(settings, launches, strict=True):
        track, i = recording.tracks[launch.stream], next(indices[launch.stream])
        if not launch.cost:
            costs.append(_GRAPH_NODE)
            continue
        begins_graph = i + 1 < len(track.costs) and not track.costs[i + 1]
        cost = _GRAPH if begins_graph else _eager_cost(recording, launch, recording.table[track.ops[i]])
        costs.append(cost + added.get(setting, 0))
    return costs


def _eager_cost(recording: Recording, launch: Launch, op: OpInfo) -> int:
    if op.kind != "kernel":
        return _EVENT if op.kind == "wait" else _COPY
    call = recording.threads[launch.thread].span_at(launch.time)
    if recording.kind == "model" or (call and call.name == "decode"):
        return _BOUND_TRITON
    if op.variant:
        return _TRITON
    return (_OPERATOR if op.family == "small" else _LIBRARY_OPERATOR) + (op.n_kernels - 1) * _FURTHER_KERNEL
