"""Records as bytes: one JSON object a line, with the record's class under "type"."""

import json
from collections.abc import Iterable
from itertools import accumulate
from operator import sub

import msgspec

from streamscope.tracing.records import Calls, Enqueued, Finished, Record

_decode = msgspec.json.Decoder(Record).decode
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode  # which writes only ASCII


def encode(records: Iterable[Record]) -> bytes:
    lines = []
    for record in records:
        fields = {"type": type(record).__name__, **msgspec.structs.asdict(record)}
        if times := fields.get("times"):
            fields["times"] = list(map(sub, times, [0, *times]))  # differences have half the digits
        lines.append(_encode(fields) + "\n")
    return "".join(lines).encode()


def decode(line: bytes) -> Record:
    """Raises ValueError, or msgspec's DecodeError, for anything but a record."""
    # A file name that is not UTF-8 leaves half of a surrogate pair in a text, and only `json` reads that.
    record: Record = msgspec.convert(json.loads(line), Record) if b"\\" in line else _decode(line)
    if type(record) in (Enqueued, Finished, Calls):
        record.times = list(accumulate(record.times))  # type: ignore[union-attr]
    return record


def includes(lines: bytes, record_class: type[Record]) -> bool:
    """Whether lines from `encode` hold such a record. Far cheaper than decoding them."""
    return b'{"type":"%b"' % record_class.__name__.encode() in lines
