"""What CUDA adds to a script's profile: its calls on the host, and the work on each stream."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from streamscope.emulator.profiler_host import in_order, nested
from streamscope.emulator.profiler_result import Event
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.records import Call, Calls, Enqueued, Finished, OpInfo, OpTable, Record

PROFILER = "profiler"  # the span in which torch stops it. It tells `analysis/causes.py` why the host waits
_FIRST_STREAM = 7  # as CUDA numbers the default one
_FIRST_OWN_NUMBER = 1 << 30  # beyond those that torch gives to operators and threads
_BY_CALL = {
    "CUDAGraph.replay": "cudaGraphLaunch",
    "wait_event": "cudaStreamWaitEvent",
    "torch.cuda.synchronize": "cudaDeviceSynchronize",
    "torch.cuda.graph": "cudaDeviceSynchronize",
    "Event.synchronize": "cudaEventSynchronize",
}
_COPIES = {
    "upload": "HtoD ({} -> Device)",
    "download": "DtoH (Device -> {})",
    "copy": "DtoD (Device -> Device)",
}
_numbers = count(_FIRST_OWN_NUMBER)


@dataclass(slots=True)
class _Span:
    start: int
    call: Call
    lane: int  # the recorder's number for a thread
    operator: str
    end: int = 0  # until it returns
    queued: int = 0  # by when a launch had queued its work
    work: list[Event] = field(default_factory=list)


class DeviceLog:
    """It sees all records, to count operations from the start of the run, but keeps only a profile's."""

    def __init__(self) -> None:
        self._table: list[OpInfo] = []
        self._n_times = Counter[tuple[type, int]]()
        self._kept: list[tuple[Record, int]] | None = None  # each with the number of its first time

    def follow(self, recorder: Recorder) -> None:
        self._recorder, sink = recorder, recorder._sink

        def both(batch: list[Record]) -> None:
            self._see(batch)
            sink(batch)

        recorder._sink = both

    def _see(self, batch: list[Record]) -> None:
        for record in batch:
            first = 0
            if isinstance(record, OpTable):
                self._table += record.entries
            elif isinstance(record, Enqueued | Finished):
                first = self._n_times[key := (type(record), record.stream)]
                self._n_times[key] += len(record.times)
            if self._kept is not None:
                self._kept.append((record, first))

    def start(self) -> None:
        self._kept = []

    def stop(self, since: int) -> list[Event]:
        """On the recorder's clock. Work that was launched before the profile is left out."""
        self._recorder.flush()
        kept, self._kept = self._kept or [], None
        spans = _spans([record for record, _ in kept if isinstance(record, Calls)], since)
        launches = [each for each in spans if each.call.kind == "launch"]
        work: dict[tuple[int, int], Event] = {}
        for record, first in kept:
            if isinstance(record, Enqueued):
                for n, index, time, cost in zip(count(first), record.ops, record.times, record.costs):
                    if launch := _launch_around(launches, time, time + cost):
                        launch.work.append(_work(self._table[index], _FIRST_STREAM + record.stream))
                        work[record.stream, n], launch.queued = launch.work[-1], launch.queued or time + cost
            elif isinstance(record, Finished):
                for n, start, end in zip(count(first // 2), record.times[::2], record.times[1::2]):
                    if event := work.get((record.stream, n)):
                        event.start, event.end = start, end
        return [*_calls(spans), *(each for each in work.values() if each.end and each.category)]


def _spans(records: list[Calls], since: int) -> list[_Span]:
    stacks: dict[int, list[_Span]] = defaultdict(list)
    spans = []
    for record in records:
        stack = stacks[record.thread]
        for time, call in zip(record.times, record.calls, strict=True):
            if call:
                operator = stack[-1].call.name if stack and stack[-1].call.kind == "operator" else ""
                stack.append(_Span(time, call, record.thread, operator))
                spans.append(stack[-1])
            elif stack:
                stack.pop().end = time
    return sorted((each for each in spans if each.start >= since), key=attrgetter("start"))


def _launch_around(launches: list[_Span], start: int, end: int) -> _Span | None:
    n_begun = bisect_right(launches, start, key=attrgetter("start"))
    return next((launches[i] for i in reversed(range(n_begun)) if launches[i].end >= end), None)


def _work(info: OpInfo, stream: int) -> Event:
    """A wait for an event has no category: a profile shows only its call."""
    event = Event("kernel" if info.kind == "kernel" else "", info.kernel or info.name, 0, 0, (stream, stream))
    event.args = {"device": 0, "stream": stream}
    if info.kind in _COPIES:
        event.category, event.args["bytes"] = "gpu_memcpy", info.bytes
        event.name = f"Memcpy {_COPIES[info.kind].format(info.memory.capitalize())}"
    elif info.variant:  # it is Triton's
        event.args["grid"] = info.grid
    return event


def _calls(spans: list[_Span]) -> Iterator[Event]:
    """CUDA's, and around those that copy or wait, the operator that makes them on a GPU."""
    own_lane = next(each.lane for each in reversed(spans) if each.call.name == PROFILER)
    last: dict[int, list[Event]] = defaultdict(list)  # of each thread: a call, and any operator of its own
    for span in filter(attrgetter("end"), spans):
        kind, thread = span.call.kind, None if span.lane == own_lane else (_FIRST_OWN_NUMBER + span.lane,) * 2
        if kind in ("queue full", "pageable copy", "blocking launch") and last[span.lane]:
            last[span.lane][0].args["blocked"] = kind  # CUDA blocks inside the launch
            for each in last[span.lane]:
                each.start, each.end = min(each.start, span.start), max(each.end, span.end)
        elif kind == "wait" or span.work:
            name = _name(span)
            category = "cuda_runtime" if name.startswith("cuda") else "cuda_driver"
            # Most of our launch prepares the work. On a GPU that is the operator's time, and not CUDA's.
            start = min([span.queued or span.start, *(each.start for each in span.work if each.end)])
            events = [Event(category, name, start, span.end, thread, correlation=next(_numbers))]
            for each in span.work:
                each.correlation = events[0].correlation
            operator = span.operator if span.operator.startswith("aten::") else ""
            if span.operator and name == "cudaStreamSynchronize" and len(last[span.lane]) > 1:
                copy = last[span.lane][1]  # this is its wait
                copy.name, copy.end = operator or copy.name, span.end
            elif operator or name == "cudaMemcpyAsync":
                events.append(Event("cpu_op", operator or "aten::copy_", span.start - 1, span.end, thread))
                events[1].number = next(_numbers)
            last[span.lane] = events
            yield from events


def _name(span: _Span) -> str:
    if name := _BY_CALL.get(span.call.name):
        return name
    if not span.work:
        return "cudaStreamSynchronize"
    if "grid" in span.work[0].args:
        return "cuLaunchKernelEx"  # Triton calls the driver
    return "cudaLaunchKernel" if span.work[0].category == "kernel" else "cudaMemcpyAsync"


def link(events: list[Event]) -> list[Event]:
    """Gives each call of CUDA, and its work, to the innermost operator around it."""
    operators: dict[int, int] = {}
    for event, around in nested([each for each in events if each.is_call]):
        if event.correlation and around:
            operators[event.correlation] = around[-1].number
    for event in events:
        if number := operators.get(event.correlation):
            event.args["External id"] = number
    return sorted(events, key=in_order)
