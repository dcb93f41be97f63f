"""Our timestamps against torch.profiler's, which on a GPU come from the hardware, through CUPTI."""

import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gpu_setting import Finding, Setting
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile, record_function

from streamscope.benchmarks.model_speed import quick_model
from streamscope.common.units import duration
from streamscope.llama import Context
from streamscope.runtime.cuda.device import CudaDevice
from streamscope.runtime.operations import Operation
from streamscope.runtime.stream import Stream
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.recording import Recording

_N_TOKENS = 4
_MARGIN_S = 0.2  # the profiler drops a kernel that its own clock, which may be off, puts outside the session
_RESOLUTION_NS = 2000  # of the two clocks together
_SHARE_THAT_MUST_AGREE = 0.95


class Interval(NamedTuple):
    kernel: str
    start: float
    end: float


def share_inside(inner: Sequence[Interval], outer: Sequence[Interval], slack: float) -> float:
    """How many of the inner intervals lie in their outer ones, once one offset has aligned the clocks."""
    pairs = list(zip(inner, outer, strict=True))
    offset = sorted(b.end - a.end for a, b in pairs)[len(pairs) // 50]  # where the ends fit most tightly
    n_inside = sum(b.start - slack <= a.start + offset and a.end + offset <= b.end + slack for a, b in pairs)
    return n_inside / len(pairs)


def timestamps(setting: Setting, launch: str) -> Iterator[Finding]:
    device, recording = setting.open(), Recording()
    is_gpu = device.kind == "cuda"
    if not is_gpu and launch == "graph":
        return  # on cpu the profiler cannot see into one
    model = quick_model(setting.config(), device)
    with Recorder(recording.extend) as recorder:
        device.trace(recorder)
        ctx = Context(model, n_ctx=_N_TOKENS, launch=launch)
        if not is_gpu:
            _show_to_the_profiler(ctx.streams[0])
        with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as profiler:
            time.sleep(_MARGIN_S)
            for token in range(_N_TOKENS):
                ctx.decode([token])
                ctx.synchronize()
            time.sleep(_MARGIN_S)

    ours = [Interval(op.info.kernel, op.start, op.end) for op in recording.ops_enqueued() if op.info.kernel]
    names, where = {each.kernel for each in ours}, DeviceType.CUDA if is_gpu else DeviceType.CPU
    theirs = [
        Interval(event.name, 1000 * event.time_range.start, 1000 * event.time_range.end)
        for event in sorted(profiler.events(), key=lambda event: event.time_range.start)
        if event.device_type == where and event.name in names
    ]
    is_same_order = [each.kernel for each in ours] == [each.kernel for each in theirs]
    yield Finding(f"{launch}: we saw {len(ours)} kernels, and the profiler {len(theirs)}", is_same_order)
    if not is_same_order:
        return
    # A GPU's events stand around the kernel. On cpu it is the profiler's marks that do.
    inner, outer = (theirs, ours) if is_gpu else (ours, theirs)
    share = share_inside(inner, outer, slack := 2 * recording.clock_error + _RESOLUTION_NS)
    is_estimated = launch == "graph" and isinstance(device, CudaDevice) and not device.times_kernels_in_graphs
    yield Finding(
        f"  {share:.1%} agree within {duration(slack)}",
        None if is_estimated else share >= _SHARE_THAT_MUST_AGREE,
    )
    lengths = [median(each.end - each.start for each in side) for side in (ours, theirs)]
    yield Finding(
        f"  the median kernel takes {duration(lengths[0])} by our times, {duration(lengths[1])} by its"
    )


def _show_to_the_profiler(stream: Stream) -> None:
    """It knows nothing of the cpu device's workers, so the host marks each kernel, and waits for it."""
    enqueue = stream.enqueue

    def one_by_one(*kernels: Operation) -> None:
        for kernel in kernels:
            stream.synchronize()  # for any copy before it
            with record_function(kernel.info.kernel):
                enqueue(kernel)
                stream.synchronize()

    stream.enqueue = one_by_one  # type: ignore[method-assign]
