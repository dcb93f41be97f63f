"""A recording in the Chrome trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from heapq import merge
from itertools import count, groupby, repeat
from typing import Any, TextIO

from streamscope.tracing.recording import Recording
from streamscope.tracing.steps import step, step_numbers
from streamscope.tracing.track import NEVER, Op

Event = dict[str, Any]

_HOST, _DEVICE = 1, 2
_CALLS, _TOKENS = {"pid": _HOST, "tid": 1}, {"pid": _HOST, "tid": 2}
_FIRST_STREAM_TID = 10


def write_chrome_trace(recording: Recording, file: TextIO) -> None:
    about = {**(vars(recording.info) if recording.info else {}), "clock_error_ns": recording.clock_error}
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(about)}, "traceEvents": [')
    for i, event in enumerate(_events(recording)):
        file.write(f"{',' if i else ''}\n{json.dumps(event, separators=(',', ':'))}")
    file.write("\n]}\n")


def _microseconds(nanoseconds: int) -> float:
    """In 64ths, which add exactly. With decimals, a slice could end a hair after the next one's start."""
    return nanoseconds * 64 // 1000 / 64


def _slice(track: Event, name: str, category: str, begin: int, end: int, **args: object) -> Event:
    start = _microseconds(begin)
    return {
        "ph": "X",
        **track,
        "name": name,
        "cat": category,
        "ts": start,
        "dur": _microseconds(end) - start,
        "args": args,
    }


def _events(recording: Recording) -> Iterator[Event]:
    def named(kind: str, track: Event, name: str) -> Event:
        return {"ph": "M", "name": f"{kind}_name", **track, "args": {"name": name}}

    yield from [
        named("process", _CALLS, "host"),
        named("thread", _CALLS, "calls"),
        named("thread", _TOKENS, "tokens"),
    ]
    yield named("process", {"pid": _DEVICE}, recording.info.device if recording.info else "device")
    for each in (step(recording, number) for number in step_numbers(recording)):
        text, read = each.token.text if each.token else None, each.read.freshness if each.read else None
        yield _slice(_TOKENS, f"token {each.number + 1}", "token", each.begin, each.end, text=text, read=read)
    for span in recording.spans_begun():
        yield _slice(_CALLS, span.name, "call", span.begin, min(span.end, recording.horizon))
    marks = [(each.time, "held", "") for each in recording.holds]
    marks += [(recording.fault.time, "fault reported", recording.fault.message)] if recording.fault else []
    for time, name, note in marks:
        yield {"ph": "i", "s": "g", **_CALLS, "name": name, "ts": _microseconds(time), "args": {"note": note}}

    flow_ids = count(1)
    for stream, track in enumerate(recording.tracks):
        lane = {"pid": _DEVICE, "tid": _FIRST_STREAM_TID + stream}
        yield named("thread", lane, track.name)
        yield from _operations(
            list(recording.ops(stream, 0, len(track.ops))), lane, flow_ids, recording.horizon
        )
    yield from _queue_depth(recording)


def _operations(ops: list[Op], lane: Event, flow_ids: Iterator[int], horizon: int) -> Iterator[Event]:
    free_from = 0
    for op, following in zip(ops, [*ops[1:], None], strict=False):
        if op.cost:
            name = "launch graph" if following and not following.cost else f"launch {op.info.title}"
            yield _slice(
                _CALLS, name, "launch", op.enqueued, min(op.enqueued + op.cost, max(horizon, op.enqueued))
            )
        if op.end == NEVER:
            continue
        # Within a device clock's error two neighbours may overlap, which the format does not allow.
        start, free_from = max(op.start, free_from), max(op.end, free_from)
        details = {"kernel": op.info.kernel, "grid": op.info.grid, "bytes": op.bytes, "flops": op.flops}
        yield _slice(
            lane, op.info.title, op.info.kind, start, free_from, **details, queued_ns=op.start - op.enqueued
        )
        flow = {"name": "launch", "cat": "flow", "id": next(flow_ids)}
        yield {"ph": "s", **_CALLS, **flow, "ts": _microseconds(op.enqueued)}
        yield {"ph": "f", "bp": "e", **lane, **flow, "ts": _microseconds(start)}


def _queue_depth(recording: Recording) -> Iterator[Event]:
    rises = [zip(track.enqueued, repeat(1)) for track in recording.tracks]
    falls = [zip(sorted(track.ends), repeat(-1)) for track in recording.tracks]
    depth = 0
    for time, changes in groupby(merge(*rises, *falls), key=lambda change: _microseconds(change[0])):
        depth += sum(change for _, change in changes)
        yield {
            "ph": "C",
            "pid": _DEVICE,
            "name": "queue depth",
            "ts": time,
            "args": {"operations": max(0, depth)},
        }
