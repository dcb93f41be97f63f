"""What we record, against torch.profiler, whose times come from the hardware. Our reader opens its file."""

import copy
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from gpu_measures import LEAST_SPEED_KEPT, Finding, Setting
from timing import answer, chat_for, quick_model
from torch.profiler import ProfilerActivity, profile, record_function

from streamscope.analysis.files import read_recording
from streamscope.analysis.intervals import event_part, launch_part
from streamscope.common.switches import Switches
from streamscope.common.units import duration
from streamscope.llama.chat import Chat
from streamscope.llama.model import Model
from streamscope.llama.trace import describe_run
from streamscope.runtime.operations import Operation
from streamscope.runtime.stream import Stream
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import Op

_N_TOKENS, _N_FOR_SPEED = 4, 256
_MARGIN_S = 0.2  # the profiler drops a kernel that its own clock, which may be off, puts outside the session
_RESOLUTION_NS = 2000  # of the two clocks together
_TOLERANCE = 0.1
_SHARE_THAT_MUST_AGREE = 0.95


def kernel_times(setting: Setting, launch: str) -> Iterator[Finding]:
    """The same run, seen by both."""
    device, recording = setting.open(), Recording()
    if device.kind != "cuda" and launch == "graph":
        return  # on cpu the profiler cannot see into one
    model = quick_model(setting.config(), device)
    with Recorder(recording.extend) as recorder:
        chat = _traced_chat(model, recorder, Switches(launch=launch), _N_TOKENS)
        if device.kind != "cuda":
            _show_to_the_profiler(chat.ctx.streams[0])
        profiled = profile_of(lambda: answer(chat), is_gpu=device.kind == "cuda")
    ours, theirs = _kernels(recording), _kernels(profiled)
    is_same_order = [each.info.kernel for each in ours] == [each.info.full_name for each in theirs]
    yield Finding(f"{launch}: we saw {len(ours)} kernels, and the profiler {len(theirs)}", is_same_order)
    if is_same_order:
        # On cpu the profiler's marks stand around our times. Per layer, a kernel's time is only an estimate.
        is_judged = device.kind == "cuda" and (launch == "eager" or "per layer" not in device.timing_note)
        for text, holds in compare(recording, ours, theirs):
            yield Finding(f"  {text}", holds if is_judged else None)


def compare(recording: Recording, ours: Sequence[Op], theirs: Sequence[Op]) -> Iterator[Finding]:
    """By our recording, a kernel took at most its interval, and at least that less a launch and an event."""
    least = [op.duration - launch_part(recording, op) - event_part(recording, op) for op in ours]
    inside = share_inside(theirs, ours, slack := 2 * recording.clock_error + _RESOLUTION_NS)
    yield Finding(
        f"{inside:.1%} lie in our interval, within {duration(slack)}", inside >= _SHARE_THAT_MUST_AGREE
    )

    def agrees(low: float, true: float, high: float, resolution: int) -> bool:
        return low - resolution - _TOLERANCE * true <= true <= high + resolution + _TOLERANCE * true

    triples = list(zip(least, (op.duration for op in theirs), (op.duration for op in ours), strict=True))
    share = sum(agrees(*each, _RESOLUTION_NS) for each in triples) / len(triples)
    medians = [duration(median(each)) for each in zip(*triples, strict=True)]
    yield Finding(
        f"{share:.1%} of durations agree; the median is {medians[0]} to {medians[2]}, by it {medians[1]}",
        share >= _SHARE_THAT_MUST_AGREE,
    )
    low, true, high = map(sum, zip(*triples, strict=True))
    yield Finding(
        f"busy for {duration(low)} to {duration(high)}, and by it {duration(true)}",
        agrees(low, true, high, 0),
    )


def share_inside(inner: Sequence[Op], outer: Sequence[Op], slack: float) -> float:
    """How many of the inner intervals lie in their outer ones, once one offset has aligned the clocks."""
    pairs = list(zip(inner, outer, strict=True))
    offset = sorted(b.end - a.end for a, b in pairs)[len(pairs) // 50]  # where the ends fit most tightly
    n_inside = sum(b.start - slack <= a.start + offset and a.end + offset <= b.end + slack for a, b in pairs)
    return n_inside / len(pairs)


def traced_speed(setting: Setting) -> Iterator[Finding]:
    """The speed that a recording shows, against the profiler's view of a run that we do not trace."""
    device, recording = setting.open(), Recording()
    if device.kind != "cuda":
        return
    model = quick_model(setting.config(), device)
    answer(untraced := chat_for(model, Switches(), _N_FOR_SPEED))
    profiled = _kernels(profile_of(lambda: answer(untraced), is_gpu=True))
    ends = [op.end for op in profiled if op.info.full_name == "matvec_kernel"]  # a prompt has only its head
    theirs = (_N_FOR_SPEED - 1) * 1e9 / (ends[-1] - ends[0])
    with Recorder(recording.extend, time_every=device.time_every) as recorder:
        answer(_traced_chat(model, recorder, Switches(), _N_FOR_SPEED))
    ours = (_N_FOR_SPEED - 1) * 1e9 / (recording.tokens[-1].time - recording.tokens[0].time)
    yield Finding(
        f"{ours:,.0f} tokens/s in our recording, and {theirs:,.0f} in the profiler's",
        ours >= LEAST_SPEED_KEPT * theirs,
    )


def _traced_chat(model: Model, recorder: Recorder, switches: Switches, n_tokens: int) -> Chat:
    traced = replace(model, device=copy.copy(model.device))
    traced.device.trace(recorder)
    recorder.emit(describe_run("random weights", traced.device, traced, None))
    return chat_for(traced, switches, n_tokens)


def _kernels(recording: Recording) -> list[Op]:
    ops = (op for op in recording.ops_enqueued() if (op.info.full_name or op.info.kernel).endswith("_kernel"))
    return sorted(ops, key=lambda op: op.start if op.info.full_name else op.number)


def profile_of(run: Callable[[], object], *, is_gpu: bool) -> Recording:
    with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as profiler:
        time.sleep(_MARGIN_S)
        run()
        time.sleep(_MARGIN_S)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "profile.json")))
        if not is_gpu:
            _turn_marks_into_kernels(path)
        return read_recording(path)


# Only for the rehearsal on cpu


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


def _turn_marks_into_kernels(path: Path) -> None:
    trace = json.loads(path.read_bytes())
    for i, event in enumerate(trace["traceEvents"]):
        if event.get("cat") == "user_annotation":
            event.update(cat="kernel", args={"device": 0, "stream": 7, "correlation": i})
    path.write_text(json.dumps(trace))
