"""Nests a thread's events by time: Python's functions, annotations, torch's operators and CUDA's calls."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from streamscope.common.paths import short_path, shorten_paths
from streamscope.profiles.events import HostEvent
from streamscope.tracing.host_thread import DEEPEST_CALL
from streamscope.tracing.records import Call, CallKind

# Of events with the very same times, the first of these is the outermost.
_RANKS = {"step": 0, "annotation": 1, "function": 2, "operator": 3, "api": 4}
_FUNCTION = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
_BUILT_IN = re.compile(r"<built-in (?:method|function) (\w+)(?: of (\w+) object.*)?>")
_LIBRARY = re.compile(
    r"(?<![^/])((torch|triton)/|(contextlib|functools|runpy|threading)\.py$)|^<(frozen|string)"
)
# On Windows, older versions do not escape a path. JSON then reads the \n in torch\nn as a line break.
_SLASHES = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})


class Nested(NamedTuple):
    """A thread's calls as `records.Calls` has them."""

    times: list[int]
    calls: list[Call | None]
    operators: dict[HostEvent, list[HostEvent]]  # those around each launch, from the outside in


def nest(events: list[HostEvent], api_call: Callable[[HostEvent], Call]) -> Nested:
    """Events of different kinds can cross: an annotation begins inside the function that opens it, and
    outlasts it. Then the one that loses less is cut short, but never a call of CUDA, whose time we report."""
    result = Nested([], [], {})
    stack: list[tuple[HostEvent, int]] = []  # each open event, and when it will be closed

    def close(time: int) -> None:
        stack.pop()
        result.times.append(time)
        result.calls.append(None)

    for event in sorted(events, key=lambda each: (each.begin, -each.end, _RANKS[each.kind])):
        while (
            stack and stack[-1][1] <= event.begin and (stack[-1][1] < event.end or stack[-1][0].kind == "api")
        ):
            close(stack[-1][1])
        end, is_api = event.end, event.kind == "api"
        while stack and (limit := stack[-1][1]) < end:
            if stack[-1][0].kind != "api" and (is_api or limit - event.begin < end - limit):
                close(event.begin)
            else:
                end = limit
        if len(stack) >= DEEPEST_CALL - (0 if is_api else 2):
            continue
        call = api_call(event) if is_api else _described(event.kind, event.name)
        if is_api and call.kind != "api":
            result.operators[event] = [each for each, _ in stack if each.kind == "operator"]
        stack.append((event, end))
        result.times.append(event.begin)
        result.calls.append(call)
    while stack:
        close(stack[-1][1])
    return result


@lru_cache(maxsize=1 << 16)
def _described(kind: CallKind, name: str) -> Call:
    if kind != "function":
        return Call(name, kind=kind)
    if function := _FUNCTION.fullmatch(name):  # like "model.py(276): forward"
        file, line, name = function.groups()
        file = file.translate(_SLASHES)
        library = _LIBRARY.search(file)
        source = f"{shorten_paths(file[library.start() :] if library else short_path(file))}:{line}"
        return Call(shorten_paths(name), kind="library" if library else "function", source=source)
    if built_in := _BUILT_IN.fullmatch(name):
        method, owner = built_in.groups()
        name = f"{owner}.{method}" if owner and owner not in ("type", "PyCapsule") else method
    return Call(shorten_paths(name), kind="library")
