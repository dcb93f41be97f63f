"""A recording in the Chrome trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from heapq import merge
from itertools import count, groupby, repeat
from typing import Any

from msgspec.structs import asdict

from streamscope.analysis.callers import launch_of
from streamscope.analysis.intervals import launch_part
from streamscope.analysis.steps import all_steps
from streamscope.analysis.waits import Wait
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Op

TraceEvent = dict[str, Any]

BEGINNING = '{"displayTimeUnit": "ns", "otherData": '
_HOST, _DEVICE = 1, 2
_CALLS, _TOKENS = {"pid": _HOST, "tid": 1}, {"pid": _HOST, "tid": 2}
_FIRST_STREAM_TID = 10
_FIRST_THREAD_TID, _FIRST_OVERLAP_TID = 1_000_000, 2_000_000


def chrome_trace(recording: Recording) -> Iterator[str]:
    """The file, piece by piece."""
    about = {**(asdict(recording.info) if recording.info else {}), "clock_error_ns": recording.clock_error}
    about |= {"cut_short": recording.cut_because, "unchecked": recording.unchecked}
    yield f'{BEGINNING}{json.dumps(about)}, "traceEvents": ['
    for i, event in enumerate(_events(recording)):
        yield f"{',' if i else ''}\n{json.dumps(event, separators=(',', ':'))}"
    yield "\n]}\n"


def _microseconds(nanoseconds: int) -> float:
    """Whole nanoseconds. Perfetto rounds a start and a duration to those, each by itself, and drops a slice
    that then overlaps its neighbour."""
    return nanoseconds / 1000


def _slice(track: TraceEvent, name: str, category: str, begin: int, end: int, **args: object) -> TraceEvent:
    times = {"ts": _microseconds(begin), "dur": _microseconds(end - begin)}
    return {"ph": "X", **track, "name": name, "cat": category, **times, "args": args}


def _mark(name: str, time: int, note: str = "") -> TraceEvent:
    return {"ph": "i", "s": "g", **_CALLS, "name": name, "ts": _microseconds(time), "args": {"note": note}}


def _named(kind: str, track: TraceEvent, name: str) -> TraceEvent:
    return {"ph": "M", "name": f"{kind}_name", **track, "args": {"name": name}}


def _thread(number: int) -> TraceEvent:
    return {"pid": _HOST, "tid": _FIRST_THREAD_TID + number} if number else _CALLS


def _events(recording: Recording) -> Iterator[TraceEvent]:
    device, mark = recording.info.device if recording.info else "device", ""
    if card := recording.predicted_for:
        device, mark = "device", f", PREDICTED for {card}"
    yield _named("process", _CALLS, f"host{mark}")
    yield _named("thread", _TOKENS, f"{recording.step_word}s{mark}")
    yield _named("process", {"pid": _DEVICE}, device + mark)
    for step in all_steps(recording):
        text = "".join(token.text for token in step.tokens) if step.tokens else step.name or None
        read, word = step.read.freshness if step.read else None, recording.step_word
        yield _slice(_TOKENS, f"{word} {step.number + 1}", word, step.begin, step.end, text=text, read=read)
    for number, thread in enumerate(recording.threads):
        yield _named("thread", _thread(number), thread.name or "calls")
        for span in thread.spans_begun():
            about = {"source": span.source} if span.source else {}
            if span.awaited:
                about["waited_for"] = Wait(recording, span).target() + (
                    " (inferred)" if span.is_inferred else ""
                )
            yield _slice(
                _thread(number), span.name, "call", span.begin, min(span.end, recording.horizon), **about
            )
    for hold in recording.holds:
        yield _mark("held", hold.time)
    if recording.fault:
        yield _mark("fault reported", recording.fault.time, recording.fault.message)
    if recording.cut_because:
        yield _mark("the recording is cut short", recording.horizon, recording.cut_because)

    flow_ids = count(1)
    for stream, track in enumerate(recording.tracks):
        lane = {"pid": _DEVICE, "tid": _FIRST_STREAM_TID + stream}
        ops = list(recording.ops(stream, 0, len(track.ops)))
        yield _named("thread", lane, track.title)
        yield from _operations(recording, ops, lane, flow_ids)
    yield from _queue_depth(recording)


def _operations(
    recording: Recording, ops: list[Op], lane: TraceEvent, flow_ids: Iterator[int]
) -> Iterator[TraceEvent]:
    """A track allows no overlap, so an operation that overlaps the last goes on a further one."""
    tracks, free_from = [lane], [0]
    has_calls = any(thread.launches for thread in recording.threads)
    for op, following in zip(ops, [*ops[1:], None], strict=False):
        call = launch_of(recording, op) if has_calls else None
        if op.cost and not has_calls:  # our own loop's launches are not among its calls
            name = "launch graph" if following and not following.cost else f"launch {op.info.title}"
            returned = min(op.enqueued + op.cost, max(recording.horizon, op.enqueued))
            yield _slice(_CALLS, name, "launch", op.enqueued, returned)
        if op.end == NEVER:
            continue
        start, end = op.start, op.end
        if not recording.tracks[op.stream].may_overlap:  # then it is only the error of the device's clock
            start, end = max(start, free_from[0]), max(end, free_from[0])
        i = next((i for i, time in enumerate(free_from) if time <= start), len(tracks))
        if i == len(tracks):
            tracks.append({"pid": _DEVICE, "tid": _FIRST_OVERLAP_TID + next(flow_ids)})
            free_from.append(0)
            yield _named("thread", tracks[i], f"{recording.tracks[op.stream].title}, overlapping")
        free_from[i], launched = end, call.begin if call else None if has_calls else op.enqueued
        details: dict[str, object] = {"kernel": op.info.full_name or op.info.kernel, "grid": op.info.grid}
        details |= {"bytes": op.bytes or None, "flops": op.flops or None}
        details["queued_ns"] = None if launched is None else op.start - launched
        if launch_part(recording, op):
            details["includes_its_launch"] = True
        yield _slice(tracks[i], op.info.title, op.info.kind, start, end, **details)
        if launched is not None:
            yield from _flow(next(flow_ids), _thread(call.thread if call else 0), launched, tracks[i], start)


def _flow(number: int, host: TraceEvent, launched: int, stream: TraceEvent, start: int) -> list[TraceEvent]:
    flow = {"name": "launch", "cat": "flow", "id": number}
    return [
        {"ph": "s", **host, **flow, "ts": _microseconds(launched)},
        {"ph": "f", "bp": "e", **stream, **flow, "ts": _microseconds(start)},
    ]


def _queue_depth(recording: Recording) -> Iterator[TraceEvent]:
    rises = [zip(track.enqueued, repeat(1)) for track in recording.tracks]
    falls = [zip(sorted(track.ends), repeat(-1)) for track in recording.tracks]
    depth = 0
    for time, changes in groupby(merge(*rises, *falls), key=lambda change: _microseconds(change[0])):
        depth += sum(change for _, change in changes)
        counter = {"operations": max(0, depth)}
        yield {"ph": "C", "pid": _DEVICE, "name": "queue depth", "ts": time, "args": counter}
