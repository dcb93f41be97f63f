"""The host's part of a script's profile: what torch recorded, less all that the emulator itself did."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from streamscope.emulator.profiler_result import Event, Thread
from streamscope.tracing.script_lines import is_ours

OURS, TICK = "streamscope", "streamscope's clock"  # the names of the events that we record ourselves
_MODE, _IN_A_COPY = "PythonDispatchMode", "): to_side"
# Our own autograd functions and operations get the names of torch's that they stand for.
_RENAMED = {
    "_ToSide": "aten::to",
    "_ToSideBackward": "ToCopyBackward0",
    "_Recurrent": "aten::_cudnn_rnn",
    "_RecurrentBackward": "CudnnRnnBackward0",
    "cudnn::rnn": "aten::_cudnn_rnn",
    "cudnn::rnn_backward": "aten::_cudnn_rnn_backward",
}


def host_events(result: Any) -> list[Event]:
    """Only torch's tree has the addresses of memory, and in older versions Python's functions."""
    listed = {(each.start_ns(), each.name()): each for each in result.events()}
    threads = {each.start_thread_id(): each.device_resource_id() for each in listed.values()}
    events, nodes = [], list(result.experimental_event_tree())
    for node in nodes:
        name, start, kind = node.name, node.start_time_ns, node.tag.name
        nodes += node.children
        own = listed.get((start, name))
        if kind == "Allocation":
            block = node.extra_fields
            event = Event.of_memory(start, block.alloc_size, block.ptr, is_on_device=False)
        elif kind in ("PyCall", "PyCCall"):
            event = Event("python_function", name, start, node.end_time_ns, recorded=own)
        elif own:
            category = "user_annotation" if own.is_user_annotation() else "cpu_op"
            *outer, last = name.rpartition(": ")  # "autograd::engine::evaluate_function: MmBackward0"
            event = Event(
                category, "".join([*outer, _RENAMED.get(last, last)]), start, own.end_ns(), None, own
            )
            event.number = own.correlation_id()
        else:
            continue
        event.thread = node.start_tid, threads.get(node.start_tid, 0)
        events.append(event)
    return sorted(events, key=in_order)


def in_order(event: Event) -> tuple[int, int]:
    return event.start, -event.end


def nested(events: list[Event]) -> Iterator[tuple[Event, list[Event]]]:
    """Each event, with those of its thread that are open as it begins, outermost first."""
    stacks: dict[Thread | None, list[Event]] = defaultdict(list)
    for event in sorted(events, key=in_order):
        stack = stacks[event.thread]
        while stack and stack[-1].end <= event.start:
            stack.pop()
        yield event, [each for each in stack if each.end > event.start]
        stack.append(event)


def without_ours(recorded: list[Event], added: list[Event]) -> list[Event]:
    frames = [each for each in recorded if each.category == "python_function"]
    events = added + [
        event
        for event, around in nested([each for each in recorded if each.category != "python_function"])
        if event.name not in (OURS, TICK, _MODE) and all(each.name != OURS for each in around)
    ]
    memory = _memory([each for each in events if each.category == "cpu_instant_event"])
    calls = _calls([each for each in events if each.is_call])
    return [*calls, *_frames(frames, calls), *memory, *(each for each in added if each.is_work)]


def _calls(events: list[Event]) -> list[Event]:
    kept = []
    for event, around in nested(events):
        names = [each.name for each in around]
        # Our mode and our autocast get an operation and call it again, so torch records it twice.
        # An operator that we added is needed only if torch did not record it.
        if event.category != "cpu_op" or event.name not in (names[-1:] if event.recorded else names):
            kept.append(event)
    return kept


def _memory(events: list[Event]) -> list[Event]:
    """To torch, a tensor of the device is in the host's memory."""
    kept: list[Event] = []
    on_host: dict[int, Event] = {}  # by address
    moved = set()
    for event in sorted(events, key=in_order):
        allocation = on_host.pop(event.args["Addr"], None)
        if event.args["Device Type"]:
            moved.add(allocation)
        elif event.args["Bytes"] > 0:
            on_host[event.args["Addr"]] = event
        elif not allocation:
            continue
        kept.append(event)
    return [each for each in kept if each not in moved]


def _frames(frames: list[Event], others: list[Event]) -> list[Event]:
    """What we or an operator call is ours too, unless it leads to an operator, as a script's hook does."""
    leading = {
        frame
        for event, around in nested([*frames, *others])
        if event.is_call
        for frame in around
        if frame.end >= event.end
    }
    kept, shown = [], set()
    for frame, around in nested([*frames, *(each for each in others if each.category == "cpu_op")]):
        if frame.category == "cpu_op" or _is_our_frame(frame.name):
            continue
        if around and around[-1] in shown:
            kept.append(frame)
        elif (
            frame not in leading
            or frame.name.startswith("<built-in")
            or any(_IN_A_COPY in each.name for each in around)
        ):
            continue
        elif frame.name != next((each.name for each in reversed(around) if each in shown), ""):
            kept.append(frame)  # or else it is a function of torch's, which our mode calls again
        shown.add(frame)
    return kept


@cache
def _is_our_frame(name: str) -> bool:
    """It is like "model.py(276): forward", with a path that begins in any folder of `sys.path`."""
    file = name.rpartition("): ")[0].rpartition("(")[0]
    if file == "<frozen runpy>" or Path(file).match("torch/overrides.py"):  # they lead only to us
        return True
    path = next(filter(Path.is_file, (Path(folder, file) for folder in sys.path)), None)
    return path is not None and is_ours(str(path))
