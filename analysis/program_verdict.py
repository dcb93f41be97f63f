"""One sentence on what limits someone's own program, and what would help."""

from collections import Counter

from streamscope.analysis import breakdown as causes
from streamscope.analysis.breakdown import Breakdown, by_kernel
from streamscope.analysis.callers import short_path
from streamscope.analysis.causes import ASKED, LOADS_CODE
from streamscope.analysis.overall import slow_calls, time_loading
from streamscope.analysis.runs import Run
from streamscope.analysis.verdict import BUSY_ENOUGH
from streamscope.analysis.waits import Wait, by_place, total_time
from streamscope.common.units import counted, duration, size
from streamscope.tracing.host_thread import during

_WORTH_NAMING = 0.15  # of the time


def program_verdict(b: Breakdown, run: Run) -> str:
    """`b` is the breakdown of `run`."""
    if not b.times:
        return "No operation was recorded, so nothing can be said."
    unexplained = b.idle.get(causes.UNEXPLAINED, 0)
    if b.share(b.busy + unexplained) >= BUSY_ENOUGH:
        return f"The device limits this run: {_device_bound(b, run, unexplained, _worst_waits(b, run))}."
    return f"{_host_bound(b, run, _worst_waits(b, run), b.share(b.duration - b.busy - unexplained))}."


def _period(run: Run) -> str:
    """A profile's steps can leave out much of the file, such as its start-up."""
    first, last = run.numbers[0] + 1, run.numbers[-1] + 1
    if run.recording.is_script or len(run.numbers) == len(run.recording.steps):
        return "the time"
    return f"the time in step {first}" if first == last else f"the time in steps {first} to {last}"


def _has_gpus(run: Run) -> bool:
    return len({track.device for track in run.recording.tracks}) > 1


def _worst_waits(b: Breakdown, run: Run) -> tuple[Wait, str] | None:
    """The longest wait of the place that waits most, and a few words on all of that place's waits."""
    recording, threads = run.recording, run.recording.launching_threads
    spans = [span for thread in threads for span in during(thread.waits, run[0].begin, run[-1].end)]
    # A full queue is only a sign that the host is far ahead.
    if not (groups := by_place(recording, [span for span in spans if span.kind != "queue full"])):
        return None
    time = total_time(recording, groups[0])
    if b.share(time) < _WORTH_NAMING and groups[0][0].kind != "blocking launch":
        return None
    longest = max((Wait(recording, span) for span in groups[0]), key=lambda wait: wait.duration)
    words, details = f"{duration(time)} in {longest.span.name}", []
    if len(groups[0]) > 1:
        what = "pageable copy" if longest.span.kind == "pageable copy" else "wait"
        words = f"{duration(time)} in {counted(len(groups[0]), what)}"
        details.append(f"the longest {duration(longest.duration)}")
    if longest.copy and longest.copy.bytes:
        details.append(f"for {size(longest.copy.bytes)}")
    if longest.where:
        details.append(f"in {short_path(longest.where)}")
    return longest, words + f" ({' '.join(details)})" * bool(details)


def _device_bound(b: Breakdown, run: Run, unexplained: int, worst: tuple[Wait, str] | None) -> str:
    kernels = by_kernel(b.times)
    ((kernel, time),) = kernels.most_common(1)
    busy = f"{'at least one GPU' if _has_gpus(run) else 'it'} is busy {b.share(b.busy):.0%} of {_period(run)}"
    if b.share(unexplained) >= _WORTH_NAMING:
        busy += f", and probably {b.share(unexplained):.0%} more on work not in the file"
    else:
        name = "copies" if kernel == "copy" else kernel if len(kernel) <= 32 else kernel[:31] + "…"
        busy += f", {time / max(1, kernels.total()):.0%} of that in {name}"
    only = "only less work on the device would shorten the run"
    if not worst:
        return f"{busy}, so {only}"
    wait, words = worst
    if wait.cause.remedy and wait.cause is not ASKED:
        return f"{busy}; the host waits {words}. To free the host, {wait.cause.remedy}. But {only}"
    return f"{busy}; the host waits {words}, but {only}"


def _host_bound(b: Breakdown, run: Run, worst: tuple[Wait, str] | None, idle_share: float) -> str:
    period = "the whole run" if run.recording.is_script else _period(run)
    idle = f"{'every GPU' if _has_gpus(run) else 'the device'} is idle {idle_share:.0%} of {period}"
    if not any(thread.launches or thread.waits for thread in run.recording.threads):
        return f"The file has no launches, so it cannot say why {idle}; record the CPU's activity too"
    working, between = b.idle.get(causes.WORKING, 0), b.idle.get(causes.BETWEEN_OPERATIONS, 0)
    launching = b.idle.get(causes.LAUNCHING, 0) + b.idle.get(causes.LEAVING_WAIT, 0)
    if working > max(launching, between):
        return _other_work(b, run, idle)
    if worst and worst[0].cause.remedy:
        wait, words = worst
        return (
            f"Waiting limits this run: the host spends {words}, because {wait.cause.reason}, and cannot "
            f"queue work meanwhile, so {idle}; {wait.cause.remedy}"
        )
    if between > launching:
        return (
            f"Starting operations limits this run: {idle}, mostly between operations that were already "
            "queued; fewer and larger kernels would help"
        ) + ", as torch.compile makes" * (not run.recording.is_script)
    cost, work = b.phases["enqueue"] / max(1, b.n_launches), b.busy / max(1, b.n_launches)
    return (
        f"Launching limits this run: the host makes a launch every {duration(cost)}, and each gives the "
        f"device {duration(work)} of work, so {idle}; a CUDA graph or a larger batch would help"
    )


def _other_work(b: Breakdown, run: Run, idle: str) -> str:
    name, is_cuda = max(b.idle_in, key=b.idle_in.__getitem__)
    slow, loading = Counter[str](), 0
    for span in slow_calls(run.recording):
        if run[0].begin <= span.begin < run[-1].end:
            slow[span.name] += span.end - span.begin
            loading += time_loading(run.recording, span)
    if 2 * loading > b.idle[causes.WORKING]:
        return (
            f"Loading code limits this run: {idle}, most of all because CUDA takes {duration(loading)} to "
            "load kernels at their first use; run a few steps before you record"
        )
    if 2 * slow.total() > b.idle[causes.WORKING]:
        name, is_cuda = slow.most_common(1)[0][0], True
    if is_cuda and run.recording.is_script:
        return (
            f"First launches limit this run: {idle}, most of all during {name}, which waits for nothing; "
            "a kernel is compiled at its first launch, so time the later ones"
        )
    if is_cuda:
        what = "in which CUDA loads code" if LOADS_CODE.search(name) else "which does not wait for the device"
        return (
            f"Slow calls limit this run: {idle}, most of all during {name}, {what}; that is usual at the "
            "start, so run a few steps before you record"
        )
    remedy = "do that work ahead of time, or while the device has work queued"
    if not name and run.recording.is_script:
        name = "the script's own code"
    elif not name:
        name, remedy = (
            "code that the file does not name",
            "record with_stack=True or NVTX ranges to see which",
        )
    elif "DataLoader" in name:
        name, remedy = "the DataLoader", "give it more num_workers, and pin_memory=True"
    return f"The host's other work limits this run: {idle}, most of all during {name}; {remedy}"
