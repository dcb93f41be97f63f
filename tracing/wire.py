"""Records as bytes: one JSON object a line, with the record's class under "type".

A line may come from any file, so each value is checked against the record's annotations as it is read.
"""

import json
import math
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate
from operator import sub
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from streamscope.tracing.records import Instants, Record

_CLASSES = {record_class.__name__: record_class for record_class in get_args(Record)}
_LARGEST = 2**60  # so that sums of a few still fit 64 bits
_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(records: Iterable[Record]) -> bytes:
    lines = []
    for record in records:
        fields = {"type": type(record).__name__, **vars(record)}
        if times := fields.get("times"):
            fields["times"] = list(map(sub, times, [0, *times]))
        lines.append(_encode_json(fields) + "\n")
    return "".join(lines).encode()


def decode(line: bytes) -> Record:
    """Raises ValueError for anything but a record."""
    try:
        fields = json.loads(line)
        record_class = _CLASSES[fields.pop("type")]
        types = record_class.__annotations__
        record: Record = record_class(**{name: _reader(types[name])(value) for name, value in fields.items()})
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
        raise ValueError(f"not a record ({type(error).__name__}: {str(error)[:80]})") from None
    return record


@cache
def _reader(annotation: Any) -> Callable[[Any], Any]:
    """The function that turns JSON into a value of this type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Instants:
        return lambda values: _naturals(list(accumulate(_of_type(list, values))))
    if annotation == list[int]:
        return lambda values: _naturals(_of_type(list, values))
    if origin is Literal:
        return {choice: choice for choice in arguments}.__getitem__
    if origin is UnionType:
        return lambda value: _first_that_fits(arguments, value)
    if origin is dict:
        return lambda values: {key: _reader(arguments[1])(value) for key, value in values.items()}
    if origin is list or ... in arguments:
        return lambda values: origin(map(_reader(arguments[0]), _of_type(list, values)))
    if origin is tuple or issubclass(annotation, tuple):
        readers = [_reader(each) for each in arguments or annotation.__annotations__.values()]
        make = tuple if origin else annotation._make

        def read_tuple(values: Any) -> Any:
            return make(read(value) for read, value in zip(readers, _of_type(list, values), strict=True))

        return read_tuple
    if annotation is int:
        return lambda value: _naturals([value])[0]
    if annotation is float:
        return _magnitude
    return lambda value: _of_type(annotation, value)


def _of_type(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def _naturals(values: list[int]) -> list[int]:
    if values and not (set(map(type, values)) == {int} and min(values) >= 0 and max(values) < _LARGEST):
        raise TypeError("expected a whole number, neither negative nor huge")
    return values


def _magnitude(value: Any) -> float:
    if type(value) not in (int, float) or not (math.isfinite(value) and 0 <= value < _LARGEST):
        raise TypeError("expected a number, neither negative nor huge")
    return float(value)


def _first_that_fits(annotations: tuple[Any, ...], value: Any) -> Any:
    if value is None and type(None) in annotations:
        return None
    for annotation in annotations:
        try:
            return _reader(annotation)(value)
        except TypeError:
            continue
    raise TypeError(f"unexpected {type(value).__name__}")
