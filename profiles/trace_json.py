"""Takes a trace's JSON apart into events, even where it is invalid.

The profiler pastes names and values into the file as they are. So a name can hold a quote or a backslash, and
a value can be blank, or a bare word such as inf. No parser of JSON reads on from there.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import webencodings
from msgspec import Raw, Struct

from streamscope.profiles import remedies
from streamscope.profiles.events import ProfileError

_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)  # JSON forbids them in a name
# Every trace that has work has one of these keys. Our own export for Perfetto has none.
_KEY_OF_A_TRACE = re.compile(rb'"(schemaVersion|correlation|stream|sycl queue)" *:')
# With a key that an event can begin with, but not as a value or at the beginning of a name.
_OBJECT = re.compile(rb'\{(?<![:"]\{)(?<!: \{) *"(?:ph|cat|name|pid|ts|args)" *:')
_END_OF_EVENTS = re.compile(rb"\}[ ,]*\] *(?:[,}\[]|$)")
_NAME = re.compile(rb'"name" *: *"')
_END_OF_NAME = re.compile(rb'" *(?:, *"(?:ph|cat|pid|tid|ts|dur|args)" *:|\}$)')
_SOUND_FIELD = re.compile(
    rb'("[\w ]+") *: *("[^"\\]*"|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|\[\d+, *\d+, *\d+\]) *(?=[,}])'
)
_GPU = re.compile(rb'\{ *"id" *: *(\d{1,9}) *, *"name" *: *"([^"]*)"')


class Trace(Struct, rename="camel"):
    trace_events: list[Raw]  # each is a view of the content, which keeps memory low
    device_properties: Any = None
    base_time_nanoseconds: Any = 0
    streamscope: Any = None  # says that `run` wrote it, with no GPU


def as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    has_begun = False
    for text in webencodings.iter_decode(chunks, "utf-8")[0]:
        if not has_begun and text.lstrip()[:1] not in "{[":
            raise ProfileError(remedies.FOREIGN)
        has_begun = True
        yield text.encode().translate(_CONTROLS_TO_SPACES)


def is_trace(chunks: Iterable[bytes]) -> bool:
    before = b""
    with suppress(ProfileError):
        for piece in as_utf8(chunks):
            if _KEY_OF_A_TRACE.search(before + piece):
                return True
            before = piece[-64:]
    return False


def split_into_events(content: bytearray) -> Trace:
    try:
        trace = msgspec.json.decode(content, type=Trace | list[Raw])
    except (msgspec.DecodeError, RecursionError):
        return _split_by_patterns(content)
    return trace if isinstance(trace, Trace) else Trace(trace)


def _split_by_patterns(content: bytearray) -> Trace:
    """An event runs up to the beginning of the next. An object with no "ph" is only a part of one."""
    first = max(0, content.find(b'"traceEvents"'))
    objects = (match.start() for match in _OBJECT.finditer(content, first))
    starts, begin = [], next(objects, len(content))
    for end in chain(objects, [len(content)]):
        if content.find(b'"ph"', begin, end) >= 0:
            starts.append(begin)
        begin = end
    closing = _END_OF_EVENTS.search(content, starts[-1] if starts else first)
    if not closing:
        is_cut = starts or not content[-64:].rstrip().endswith(b"}")
        raise ProfileError(remedies.CUT_SHORT if is_cut else remedies.FOREIGN)
    view, events = memoryview(content), []
    for begin, end in zip(starts, [*starts[1:], closing.start() + 1], strict=False):
        events.append(Raw(view[begin : max(begin, content.rfind(b"}", begin, end)) + 1]))
    gpus = [{"id": int(number), "name": name.decode()} for number, name in _GPU.findall(content)]
    base = re.search(rb'"baseTimeNanoseconds" *: *(\d{1,19})', content)
    return Trace(events, gpus, int(base[1]) if base else 0)


def mended(event: bytes) -> bytes:
    """Valid JSON with the event's name and its sound fields. Each is both in the event and in its "args"."""
    fields = {}
    if (opening := _NAME.search(event)) and (closing := _END_OF_NAME.search(event, opening.end())):
        name = event[opening.end() : closing.start()].replace(b'\\"', b'"').replace(b"\\", b"/")
        fields[b'"name"'] = msgspec.json.encode(name.decode())
        event = event[: opening.start()] + event[closing.start() + 1 :]
    for key, value in _SOUND_FIELD.findall(event):
        fields.setdefault(key, value)
    needed = {b'"cat"', b'"pid"', b'"tid"'} if fields.get(b'"ph"') == b'"X"' else {b'"ph"'}
    if not fields.keys() >= {b'"name"', *needed}:
        raise ValueError("it is not valid JSON")
    flat = b",".join(b"%b:%b" % field for field in fields.items())
    return b'{%b,"args":{%b}}' % (flat, flat)
