"""Reads the Chrome trace that torch.profiler writes, from 2021's form to today's, for CUDA and ROCm."""

import re
from collections.abc import Generator, Iterable
from datetime import UTC, datetime
from decimal import Decimal
from sys import intern
from typing import Any

import msgspec
import webencodings
from msgspec import Raw, Struct, field

from streamscope.common.units import counted, size
from streamscope.tracing.profiles import remedies
from streamscope.tracing.profiles.events import (
    MOST_EVENTS,
    Correlation,
    DeviceEvent,
    HostEvent,
    Profile,
    ProfileError,
    StreamId,
    Target,
    bounded,
)
from streamscope.tracing.records import CallKind, HostMemory, OpKind

LARGEST_TRACE = 1 << 30  # unpacked
_EVENTS_AT_ONCE = 2000
# The profiler does not escape these in names, although JSON forbids them there.
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)

_HOST_CATEGORIES: dict[str, CallKind] = {
    "cuda_runtime": "api",
    "cuda_driver": "api",
    "Runtime": "api",
    "cpu_op": "operator",
    "Operator": "operator",
    "user_annotation": "annotation",
    "python_function": "function",
}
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


class _Arguments(Struct, gc=False):
    correlation: int | None = None
    device: int | None = None
    stream: int | None = None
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


class _Trace(Struct, rename="camel"):
    trace_events: list[Raw]
    device_properties: Any = None
    base_time_nanoseconds: Any = 0
    hip_version: Any = field(default=None, name="hip_runtime_version")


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
    for text in webencodings.iter_decode(chunks, "utf-8")[0]:
        if not content and text.lstrip()[:1] not in "{[":
            raise ProfileError(remedies.FOREIGN)
        content += text.encode().translate(_CONTROLS_TO_SPACES)
        check_size(len(content))
        yield 0.3 * min(1, len(content) / max(1, n_bytes))
    trace = _split_into_events(content)

    profile = Profile("torch.profiler", "rocm" if trace.hip_version else "cuda", gpus=_gpu_names(trace))
    events, problems = trace.trace_events, []
    sizes: dict[Correlation | None, int] = {}
    for i, raw in enumerate(events):
        try:
            _add(profile, _decode_event(raw), sizes)
        except (msgspec.DecodeError, ValueError, ArithmeticError, RecursionError) as error:
            problems.append(f"event {i + 1:,}: {error!s:.80}")
        if i % _EVENTS_AT_ONCE == 0:
            yield 0.3 + 0.7 * i / len(events)
    if problems:
        profile.notes.append(f"Left out as damaged: {counted(len(problems), 'event')}, first {problems[0]}.")
    if not profile.work:
        cause = remedies.NO_DEVICE_EVENTS_IN_TRACE if profile.threads else remedies.FOREIGN_TRACE
        raise ProfileError(" ".join([*[f"is damaged at {each}, and" for each in problems[:1]], cause]))
    for op in profile.work if sizes else []:
        op.bytes = op.bytes or sizes.get(op.correlation, 0)
    profile.date = _date(trace, profile.work[0].start)
    return profile


def _split_into_events(content: bytearray) -> _Trace:
    """Each event stays a view of `content` until its turn, which keeps memory low."""
    n_events = content.count(b'"ph"')
    if not n_events and b'"traceEvents"' not in content and b'"schemaVersion"' not in content:
        raise ProfileError(remedies.FOREIGN)
    if n_events > MOST_EVENTS:
        raise ProfileError(f"holds over {MOST_EVENTS:,} events, which is the limit. {remedies.SHORTER}")
    try:
        trace = msgspec.json.decode(content, type=_Trace | list[Raw])
    except (msgspec.ValidationError, RecursionError):
        raise ProfileError(remedies.FOREIGN) from None
    except msgspec.DecodeError as error:
        if not (position := re.search(r"byte (\d+)", str(error))):
            raise ProfileError(remedies.CUT_SHORT) from None
        at = int(position[1])
        near = " ".join(content[max(0, at - 40) : at + 20].decode(errors="replace").split())
        remedy = remedies.BACKSLASHES if "escape" in str(error) else "Correct that in an editor."
        raise ProfileError(f"is damaged: {error}, near {near!r}. {remedy}") from None
    return trace if isinstance(trace, _Trace) else _Trace(trace)


def _add(profile: Profile, event: _Event, sizes: dict[Correlation | None, int]) -> None:
    kind, op_kind = _HOST_CATEGORIES.get(event.cat), _DEVICE_CATEGORIES.get(event.cat)
    if event.ph != "X" or not (kind or op_kind or event.cat in ("cuda_sync", "overhead")):
        return
    if event.ts is None or event.dur is None or event.dur < 0:
        raise ValueError("it has no start, or no duration")
    begin = bounded(event.ts * 1000)
    end = bounded(begin + event.dur * 1000)
    if kind:
        call = HostEvent(kind, intern(event.name), begin, end)
        if kind == "api":
            of_call = _decode_call_arguments(event.args)
            call.correlation = _correlation(of_call.correlation)
            if of_call.size and call.correlation and "Memcpy" in call.name:
                sizes[call.correlation] = _size(of_call.size)
        profile.threads[event.pid, event.tid].append(call)
        return
    args = _decode_arguments(event.args)
    correlation = _correlation(args.correlation)
    if op_kind and args.stream is not None:
        stream = StreamId(0, args.device or 0, args.stream)
        work = DeviceEvent(op_kind, intern(event.name), stream, begin, end, correlation)
        profile.work.append(_with_details(work, args))
    elif op_kind and correlation:
        raise ValueError("it names no stream")
    elif event.cat == "cuda_sync" and correlation:
        event_record = _correlation(args.wait_on_cuda_event_record_corr_id)
        streams = _stream_number(args.stream), _stream_number(args.wait_on_stream)
        profile.targets[correlation] = Target(args.device or 0, *streams, event_record)
    elif event.name == "Command Buffer Full":
        profile.full_queues.append((begin, end))


def _correlation(number: int | None) -> Correlation | None:
    return (0, number) if number and number > 0 else None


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
    if work.kind == "copy":  # named like "Memcpy DtoH (Device -> Pageable)"
        name = work.name
        work.kind = (
            "upload" if re.search("Hto[DA]", name) else "download" if re.search("[DA]toH", name) else "copy"
        )
        memory: HostMemory = "pageable" if "Pageable" in name else "pinned" if "Pinned" in name else ""
        work.memory = memory
    return work


def _gpu_names(trace: _Trace) -> dict[int, str]:
    names = {}
    for properties in trace.device_properties if isinstance(trace.device_properties, list) else []:
        match properties:
            case {"id": int(number), "name": str(name)}:
                names[number] = name
    return names


def _date(trace: _Trace, time: int) -> str:
    """Times count from 1970, or in newer files from a base that does."""
    base = trace.base_time_nanoseconds if isinstance(trace.base_time_nanoseconds, int) else 0
    seconds = (base + time) // 10**9
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d}" if 10**9 < seconds < 2**32 else ""
