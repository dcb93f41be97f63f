"""Reads the Chrome trace that torch.profiler writes, from 2021's form to today's, for any make of GPU."""

import re
from collections import defaultdict
from collections.abc import Generator, Iterable
from datetime import UTC, datetime
from decimal import Decimal
from sys import intern
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from streamscope.common.units import counted, size
from streamscope.profiles import overheads, remedies
from streamscope.profiles.events import (
    MOST_EVENTS,
    NOT_FROM_A_GPU,
    Correlation,
    DeviceEvent,
    Gpu,
    HostEvent,
    Overhead,
    Profile,
    ProfileError,
    StreamId,
    Target,
    ThreadId,
    bounded,
)
from streamscope.profiles.processes import OnDevice, find_owners
from streamscope.profiles.trace_json import Trace, as_utf8, mended, split_into_events
from streamscope.tracing.records import CallKind, OpKind

LARGEST_TRACE = 1 << 30  # unpacked
_EVENTS_AT_ONCE = 2000

_HOST_CATEGORIES: dict[str, CallKind] = {
    "Runtime": "api",
    "cpu_op": "operator",
    "Operator": "operator",
    "user_annotation": "annotation",
    "python_function": "function",
}
_API_CATEGORIES = ("_runtime", "_driver")  # after cuda (ROCm uses that too), xpu, mtia and others
_DEVICE_CATEGORIES: dict[str, OpKind] = {
    "kernel": "kernel",
    "Kernel": "kernel",
    "gpu_memcpy": "copy",
    "Memcpy": "copy",
    "gpu_memset": "memset",
    "Memset": "memset",
}


# Only these fields are built. The parser skips the rest, which is most of a file.
class _CallArguments(Struct, gc=False):
    correlation: int | None = None
    size: Any = None  # of a copy, where older ROCm has it
    blocked: Literal["queue full", "pageable copy", "blocking launch"] | None = None


class _Arguments(Struct, gc=False):
    correlation: int | None = None
    device: int | None = None
    stream: int | None = None
    queue: int | None = field(default=None, name="sycl queue")  # Intel's word for a stream
    grid: Any = None
    bytes: Any = None
    wait_on_stream: int | None = None
    wait_on_cuda_event_record_corr_id: int | None = None


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    # In µs, with more digits than a float holds.
    ts: int | Decimal | None = None
    dur: int | Decimal | None = None
    args: Raw = Raw(b"{}")


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_call_arguments = msgspec.json.Decoder(_CallArguments, strict=False).decode
_decode_arguments = msgspec.json.Decoder(_Arguments, strict=False).decode


def check_size(n_bytes: int) -> None:
    if n_bytes > LARGEST_TRACE:
        raise ProfileError(
            f"is over {size(LARGEST_TRACE)} unpacked, the limit for a trace. {remedies.SHORTER}"
        )


def read_trace(chunks: Iterable[bytes], n_bytes: int) -> Generator[float, None, Profile]:
    """Yields the share that is done."""
    content = bytearray()
    for piece in as_utf8(chunks):
        content += piece
        check_size(len(content))
        yield 0.3 * min(1, len(content) / max(1, n_bytes))
    n_events = content.count(b'"ph"')
    if not n_events and b'"traceEvents"' not in content and b'"schemaVersion"' not in content:
        raise ProfileError(remedies.FOREIGN)
    if n_events > MOST_EVENTS:
        raise ProfileError(f"holds over {MOST_EVENTS:,} events, which is the limit. {remedies.SHORTER}")
    trace = split_into_events(content)
    reader = _Reader("rocm" if b'"hip_runtime_version"' in content else "cuda")
    for i, raw in enumerate(trace.trace_events):
        reader.read(i, raw)
        if i % _EVENTS_AT_ONCE == 0:
            yield 0.3 + 0.7 * i / len(trace.trace_events)
    return reader.finish(trace)


class _Reader:
    def __init__(self, platform: str) -> None:
        self._profile = Profile("torch.profiler", platform)
        self._processes: dict[int | str, int] = {}  # by pid
        self._extents: dict[int, list[int]] = {}
        self._sizes: dict[Correlation | None, int] = {}
        self._n_mended = 0
        # These have to wait until all the processes and threads are known.
        self._on_device: list[tuple[OnDevice, DeviceEvent | Target]] = []
        self._strays: list[tuple[_Event, HostEvent]] = []

    def read(self, position: int, raw: Raw) -> None:
        try:
            try:
                self._add(position, _decode_event(raw))
            except msgspec.ValidationError:
                raise
            except (msgspec.DecodeError, RecursionError):
                self._add(position, _decode_event(mended(bytes(raw))))
                self._n_mended += 1
        except ArithmeticError:
            self._profile.leave_out(f"event {position + 1:,}: a time is no number")
        except (msgspec.DecodeError, ValueError) as error:
            self._profile.leave_out(f"event {position + 1:,}: {error!s:.80}")

    def _add(self, position: int, event: _Event) -> None:
        kind = "api" if event.cat.endswith(_API_CATEGORIES) else _HOST_CATEGORIES.get(event.cat)
        is_on_device = event.cat in _DEVICE_CATEGORIES or event.cat == "cuda_sync"
        if event.ph != "X" or not (kind or is_on_device or event.cat in ("overhead", "xpu_sync")):
            return
        if event.ts is None or event.dur is None or event.dur < 0:
            raise ValueError("it has no start, or no duration")
        begin = bounded(event.ts * 1000)
        end = bounded(begin + event.dur * 1000)
        if kind:
            self._add_call(position, event, HostEvent(kind, intern(event.name), begin, end))
        elif is_on_device:
            self._add_on_device(position, event, begin, end)
        elif overheads.OF_INTEREST.search(event.name) or "Synchronize" in event.name:
            self._strays.append((event, HostEvent("api", intern(event.name), begin, end)))

    def _add_call(self, position: int, event: _Event, call: HostEvent) -> None:
        call.process = self._processes.setdefault(event.pid, len(self._processes))
        if call.kind == "api":
            args = _decode_call_arguments(event.args)
            call.correlation = _correlation(call.process, args.correlation)
            if args.size and call.correlation and "Memcpy" in call.name:
                self._sizes[call.correlation] = _size(args.size)
            if args.blocked:
                self._profile.blocked[call.correlation] = args.blocked
            if not event.cat.startswith(("cuda", "Runtime")):
                self._profile.platform = event.cat.rpartition("_")[0]
        elif call.kind == "operator" and b"Input Dims" in (raw := bytes(event.args)):
            call.args = Raw(raw)  # a copy, so that the file's text can be freed
        self._extents.setdefault(call.process, [position, position])[1] = position
        self._profile.threads[call.process, event.tid].append(call)

    def _add_on_device(self, position: int, event: _Event, begin: int, end: int) -> None:
        args = _decode_arguments(event.args)
        where = OnDevice(position, intern(str(event.pid)), max(0, args.correlation or 0))
        # The row on which an event is drawn also tells its GPU and its stream.
        device = _first_number(args.device, event.pid) or 0
        stream = _first_number(args.stream, args.queue, event.tid if where.number else None)
        if event.cat == "cuda_sync":
            streams = _stream_number(args.stream), _stream_number(args.wait_on_stream)
            record = _correlation(0, args.wait_on_cuda_event_record_corr_id)
            self._on_device.append((where, Target(device, *streams, record)))
        elif stream is not None:
            kind, name = _DEVICE_CATEGORIES[event.cat], intern(event.name)
            work = DeviceEvent(kind, name, StreamId(0, device, stream), begin, end, None)
            self._on_device.append((where, _with_details(work, args)))
        elif where.number:
            raise ValueError("it names no stream")

    def finish(self, trace: Trace) -> Profile:
        profile = self._profile
        profile.processes = {process: str(pid) for pid, process in self._processes.items()}
        owners = find_owners(profile, [where for where, _ in self._on_device], self._extents)
        for process, (where, event) in zip(owners, self._on_device, strict=True):
            correlation = _correlation(process, where.number)
            if isinstance(event, DeviceEvent):
                event.stream, event.correlation = StreamId(process, *event.stream[1:]), correlation
                event.bytes = event.bytes or self._sizes.get(correlation, 0)
                profile.work.append(event)
            elif correlation:
                record = event.event_record and (process, event.event_record[1])
                profile.targets[correlation] = event._replace(event_record=record)
        if not profile.work:
            cause = remedies.NO_DEVICE_EVENTS_IN_TRACE if profile.threads else remedies.FOREIGN_TRACE
            raise profile.refusal(cause)
        self._place_strays()
        if trace.streamscope:
            profile.platform = "cpu"
            profile.notes.insert(0, NOT_FROM_A_GPU)
        if self._n_mended:
            events = counted(self._n_mended, "event")
            profile.notes.append(
                f"The JSON of {events} is invalid, so only the fields that are whole were read."
            )
        profile.gpus = _gpus(trace, {op.stream for op in profile.work})
        profile.date = _date(trace, profile.work[0].start)
        return profile

    def _place_strays(self) -> None:
        """The driver's delays, and the waits for Intel's GPUs, have a pid of -1. Some have a thread's id."""
        by_id: dict[int | str, list[ThreadId]] = defaultdict(list)
        for each in self._profile.threads:
            by_id[each[1]].append(each)
        for event, call in self._strays:
            threads = by_id[event.tid] if event.tid else []
            threads = [each for each in threads if each[0] == self._processes.get(event.pid)] or threads
            thread = threads[0] if len(threads) == 1 else None
            if event.cat == "overhead":
                self._profile.overheads.append(Overhead(call.name, call.begin, call.end, thread))
            elif thread:
                call.process = thread[0]
                self._profile.threads[thread].append(call)


def _correlation(process: int, number: int | None) -> Correlation | None:
    return (process, number) if number and number > 0 else None


def _first_number(*values: int | str | None) -> int | None:
    return next((value for value in values if isinstance(value, int)), None)


def _stream_number(number: int | None) -> int | None:
    return number if number is not None and 0 <= number < 2**32 - 1 else None  # -1, signed or not


def _size(value: object) -> int:
    """ROCm may give a string, or nothing."""
    return bounded(int(str(value))) if str(value).isdecimal() else 0


def _with_details(work: DeviceEvent, args: _Arguments) -> DeviceEvent:
    match args.grid:
        case [int(x), int(y), int(z)] if min(x, y, z) > 0:
            work.grid = bounded(x), bounded(y), bounded(z)
    work.bytes = _size(args.bytes)
    # Named like "Memcpy DtoH (Device -> Pageable)". Intel has "Memcpy D2M", where M is ordinary memory.
    if work.kind == "copy":
        if re.search("Hto[DA]|[HM]2D", work.name):
            work.kind = "upload"
        elif re.search("[DA]toH|D2[HM]", work.name):
            work.kind = "download"
        if re.search("Pageable|M2D|D2M", work.name):
            work.memory = "pageable"
        elif "Pinned" in work.name:
            work.memory = "pinned"
    return work


def _gpus(trace: Trace, streams: set[StreamId]) -> dict[StreamId, Gpu]:
    names = defaultdict(set)  # a merged file lists each number several times
    for properties in trace.device_properties if isinstance(trace.device_properties, list) else []:
        match properties:
            case {"id": number, "name": str(name)}:
                names[str(number).removesuffix(".0")].add(name)
    every_name = set[str]().union(*names.values())  # ROCm numbers its GPUs in two ways
    return {each: Gpu.one_of(each.device, names.get(str(each.device), every_name)) for each in streams}


def _date(trace: Trace, time: int) -> str:
    """Times count from 1970, or in newer files from a base that does."""
    base = trace.base_time_nanoseconds if isinstance(trace.base_time_nanoseconds, int) else 0
    seconds = (base + time) // 10**9
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d}" if 10**9 < seconds < 2**32 else ""
