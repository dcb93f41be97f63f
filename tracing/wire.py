"""Records as bytes: one JSON object a line, with the record's class under "type"."""

import json
from collections.abc import Iterable
from typing import Any, get_args

from streamscope.tracing.records import OpInfo, OpTable, Record

_CLASSES = {record_class.__name__: record_class for record_class in get_args(Record)}


def encode(records: Iterable[Record]) -> bytes:
    lines = (json.dumps({"type": type(r).__name__, **vars(r)}, separators=(",", ":")) + "\n" for r in records)
    return "".join(lines).encode()


def decode(line: bytes) -> Record:
    fields = json.loads(line)
    record: Record = _CLASSES[fields.pop("type")](**fields)
    if isinstance(record, OpTable):
        return OpTable([_op_info(*entry) for entry in record.entries])
    return record


def _op_info(*fields: Any) -> OpInfo:
    """JSON has only lists, and an entry has to be hashable."""
    return OpInfo._make(tuple(field) if isinstance(field, list) else field for field in fields)
