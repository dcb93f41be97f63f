"""Who made a call: the line, operator and annotation that a reader would look for in its stack."""

from bisect import bisect_left
from operator import attrgetter

from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import Op

CallPath = tuple[str, ...]  # a call and those around it, outermost first; empty for the loop's own code

_OF_A_PROGRAM = frozenset(["step", "annotation", "function", "library", "operator", "api", "launch"])


def path_of(span: Span | None) -> CallPath:
    """A program's stack can be a hundred deep. Three of its calls say enough: the innermost of its own
    functions or annotations, the operator that this called, and the call of CUDA."""
    if span is None:
        return ()
    stack = span.stack
    if _has_own_line(span):
        return span.source, span.name
    if stack[0].kind not in _OF_A_PROGRAM:
        return tuple(each.name for each in stack)
    path: list[str] = []
    is_in_operator = False
    for each in stack:
        if each.kind in ("function", "annotation"):
            path, is_in_operator = [each.name], False
        elif each.kind == "operator" and not is_in_operator:
            path.append(each.name)
            is_in_operator = True
        elif each.kind not in ("step", "library", "operator"):
            return (*path, each.name)
    return tuple(path)


def _has_own_line(span: Span) -> bool:
    """As each call of a script has. A profile has lines only for Python's functions."""
    return bool(span.source) and span.kind not in ("function", "library")


def operator_of(span: Span) -> str | None:
    """The outermost of torch's own, which is the one that the program called."""
    names: list[str] = []
    for each in span.stack:
        if each.kind == "function":
            names = []
        elif each.kind == "operator":
            names.append(each.name)
    if "aten::item" in names:  # `if tensor:` calls it too, and this is the name that people know
        return "aten::item"
    return next((name for name in names if name.startswith("aten::")), names[-1] if names else None)


def annotation_of(span: Span) -> str | None:
    return next((each.name for each in reversed(span.stack) if each.kind == "annotation"), None)


def line_of(recording: Recording, span: Span) -> str | None:
    """As file:line. For a function, a profile has only the line at which it begins."""
    stack = span.stack
    loop = recording.loops.latest(stack[0].begin)
    if loop and loop.file and stack[0].line is not None:
        return f"{loop.file}:{loop.first_line + stack[0].line}"
    return next((each.source for each in reversed(stack) if each.source and each.kind != "library"), None)


def where(recording: Recording, span: Span) -> str | None:
    return line_of(recording, span) or operator_of(span)


def caller(recording: Recording, span: Span) -> str:
    """For a reader, such as "aten::item in train.py:40". It may be empty."""
    if _has_own_line(span):
        return f"{span.source}, through {short_path(span.library)}" if span.library else span.source
    around = short_path(line_of(recording, span) or "") or annotation_of(span)
    return " in ".join(filter(None, [operator_of(span), around]))


def short_path(source: str) -> str:
    return source.replace("\\", "/").rpartition("/")[2]


def launch_of(recording: Recording, op: Op) -> Span | None:
    """The call that queued an operation, if it has one of its own."""
    if (time := recording.launch_time(op)) is None:
        return None
    found = []
    for spans in (each for thread in recording.threads for each in (thread.launches, thread.waits)):
        if (around := during(spans, time, time + 1)) and _has_own_line(around[0]):
            return around[0]
        i = bisect_left(spans, time, key=attrgetter("begin"))
        if i < len(spans) and spans[i].begin == time and spans[i].kind != "wait":
            found.append(spans[i])
    # Several threads can begin a launch at the same time.
    return max(
        found,
        key=lambda span: (
            span.end - span.begin == op.cost,
            any(each.name == op.info.operator for each in span.stack),
        ),
        default=None,
    )
