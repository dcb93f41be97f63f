"""A script's profile, in the two forms that torch gives it: events for its tables, and a Chrome trace."""

import gzip
import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from torch._C._autograd import DeviceType

from streamscope.profiles.events import NOT_FROM_A_GPU

Thread = tuple[int, int]  # the profiler's number for it, and the system's. On the device, a stream's twice


@dataclass(slots=True, eq=False)
class Event:
    category: str  # as in the trace
    name: str
    start: int
    end: int
    thread: Thread | None = None  # None until it is known to be the one that started the profiler
    recorded: Any = None  # torch's own event, if it has one
    args: dict[str, Any] = field(default_factory=dict)  # as in the trace
    number: int = 0  # an operator's
    correlation: int = 0  # shared by a call of CUDA and the work that it queued

    @classmethod
    def of_memory(cls, time: int, n_bytes: int, address: int, *, is_on_device: bool) -> Self:
        args = {
            "Bytes": n_bytes,
            "Addr": address,
            "Device Type": int(is_on_device),
            "Device Id": is_on_device - 1,
        }
        return cls("cpu_instant_event", "[memory]", time, time, args=args)

    @property
    def is_call(self) -> bool:
        """Of an operator, or of CUDA."""
        return bool(self.number or self.correlation) and not self.is_work

    @property
    def is_work(self) -> bool:
        return "stream" in self.args


class _AsTorchs:
    """torch reads an event through methods, of which each version has more. `like` answers for the rest."""

    def __init__(self, like: Any, **answers: Any) -> None:
        self._like, self._answers = like, answers

    def __getattr__(self, name: str) -> Callable[[], Any]:
        return (lambda: self._answers[name]) if name in self._answers else getattr(self._like, name)


@dataclass
class Result:
    """In place of torch's `_ProfilerResult`."""

    recorded: Any
    kept: list[Event]
    blank: Any  # one of torch's events that has no inputs
    metadata: dict[str, str]  # the script's, as JSON

    def trace_start_ns(self) -> Any:
        return self.recorded.trace_start_ns()

    def experimental_event_tree(self) -> Any:
        warnings.warn(
            "Without a GPU, the memory timeline counts the device's tensors as the CPU's.", stacklevel=1
        )
        return self.recorded.experimental_event_tree()

    def events(self) -> list[_AsTorchs]:
        frames = {each.name for each in self.kept if each.category == "python_function"}
        # Only newer versions list Python's functions.
        listed = (each for each in self.kept if each.recorded or each.category != "python_function")
        return [self._as_torchs(each, frames) for each in listed]

    def _as_torchs(self, event: Event, frames: set[str]) -> _AsTorchs:
        if event.recorded:
            stack = [each for each in dict.fromkeys(event.recorded.stack()) if each in frames]
            return _AsTorchs(event.recorded, name=event.name, stack=stack)
        assert event.thread
        return _AsTorchs(
            self.blank,
            name=event.name,
            activity_type=event.category,
            start_ns=event.start,
            end_ns=event.end,
            duration_ns=event.end - event.start,
            start_thread_id=event.thread[0],
            end_thread_id=event.thread[0],
            device_type=DeviceType.CUDA if event.is_work or event.args.get("Device Type") else DeviceType.CPU,
            device_index=0,
            device_resource_id=event.thread[1],
            correlation_id=event.number or event.correlation,
            linked_correlation_id=event.args.get("External id", 0),
            external_id=event.number or event.args.get("External id", 0),
            nbytes=event.args.get("Bytes", 0),
            stack=[],
        )

    def save(self, path: str) -> None:
        base = self.trace_start_ns()
        trace = {
            "schemaVersion": 1,
            "streamscope": NOT_FROM_A_GPU,
            "deviceProperties": [{"id": 0, "name": "no GPU: CUDA modelled on a CPU"}],
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": base,
            "traceEvents": list(self._trace_events(base)),
        }
        with (gzip.open if str(path).endswith(".gz") else open)(path, "wt", encoding="utf-8") as file:
            json.dump({key: _parsed(text) for key, text in self.metadata.items()} | trace, file)

    def _trace_events(self, base: int) -> Iterator[dict[str, Any]]:
        for pid, name in ((os.getpid(), "python"), (0, NOT_FROM_A_GPU)):
            yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}
        for stream in {each.args["stream"] for each in self.kept if each.is_work}:
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": 0,
                "tid": stream,
                "args": {"name": f"stream {stream}"},
            }
        launches = {each.correlation for each in self.kept if each.is_work}
        for event in self.kept:
            assert event.thread
            pid = 0 if event.is_work else os.getpid()
            place = {"pid": pid, "tid": event.thread[1], "ts": (event.start - base) / 1000}
            form = {"ph": "X", "dur": (event.end - event.start) / 1000}
            if event.category == "cpu_instant_event":
                form = {"ph": "i", "s": "t"}
            yield {**form, "cat": event.category, "name": event.name, **place, "args": _arguments(event)}
            if event.correlation in launches:  # an arrow from the launch to its work
                arrow = {"ph": "f", "bp": "e"} if event.is_work else {"ph": "s"}
                yield {**arrow, "cat": "ac2g", "name": "ac2g", "id": event.correlation, **place}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # `add_metadata` does not escape a backslash
        return text.strip('"')


def _arguments(event: Event) -> dict[str, Any]:
    args = {"External id": event.number, "correlation": event.correlation}
    if own := event.recorded:
        args |= {"Input Dims": own.shapes(), "Input type": own.dtypes()}
    return {name: value for name, value in args.items() if value} | event.args
