"""`Stream`, `Event` and `CUDAGraph`. Their errors are worded as torch's own."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import count
from typing import Any, Self

import torch

from streamscope.emulator import settings
from streamscope.emulator.gpu import Capture, cuda_error, gpu, unsupported
from streamscope.emulator.memory import CUDA, is_cuda
from streamscope.emulator.pauses import query
from streamscope.emulator.queues import Mark, Order, Queue
from streamscope.emulator.races import DEFAULT_STREAM

_POOL_SIZE = 32  # torch hands out this many streams of each priority, and then the same ones again
_n_made, _n_made_for = Counter[int](), Counter[tuple[str, ...]]()
_queues: dict[int, Queue] = {}


def check_device(device: Any) -> None:
    if device is not None and not is_cuda(
        torch.device("cuda", max(0, device)) if type(device) is int else torch.device(device)
    ):
        raise ValueError(f"Expected a cuda device, but got: {device}")


class Unsupported:
    """Says so for an attribute that torch's class has and ours lacks."""

    torchs: type

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self.torchs, name):
            raise unsupported(f"{type(self).__name__}.{name}")
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")


class Stream(Unsupported):
    """A priority changes nothing here: it is only a hint on a GPU too."""

    torchs = torch.cuda.Stream
    device, device_index, device_type = CUDA, 0, 1

    def __init__(self, device: Any = None, priority: int = 0, *, _name: str = "") -> None:
        check_device(device)
        self.priority, self.stream_id = max(-3, min(0, priority)), 0
        self._name, self._outer = _name, list[Stream]()
        if _name != DEFAULT_STREAM:
            self.stream_id = 1 + _n_made[self.priority] % _POOL_SIZE - self.priority * _POOL_SIZE
            _n_made[self.priority] += 1
            self._name = _name or _variable() or f"stream {self.stream_id}"
            if self.stream_id in _queues:
                self.queue.name = self._name

    @property
    def queue(self) -> Queue:
        if self.stream_id not in _queues:
            gpu.check_usable()
            _queues[self.stream_id] = gpu.open_queue(self._name)
        return _queues[self.stream_id]

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        gpu.allow_wait(self.queue, is_flagged=False)
        return query("Stream.query", self.queue.mark())

    def synchronize(self) -> None:
        gpu.allow_wait(self.queue)
        gpu.wait("Stream.synchronize", [self.queue.mark()])

    def is_capturing(self) -> bool:
        return _queues.get(self.stream_id) in gpu.captures

    def __enter__(self) -> Self:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device=cuda:0 cuda_stream={self.stream_id:#x}>"


def _variable() -> str:
    """What the script calls the stream that it is making. The second from one line is `s#2`."""
    spot, library = gpu.recorder.lines.spot(), gpu.recorder.lines.locate()[1]
    if library or not spot or not (names := spot.assigned_names()):
        return ""
    n = _n_made_for[spot.line, *names]
    _n_made_for[spot.line, *names] += 1
    name, n_earlier = names[n % len(names)], n // len(names)
    if name.endswith("[]"):
        return name.replace("[]", f"[{n}]")
    return f"{name}#{n_earlier + 1}" if n_earlier else name


def default_stream(device: Any = None) -> Stream:
    check_device(device)
    stream: Stream = gpu.default_stream
    return stream


def current_stream(device: Any = None) -> Stream:
    check_device(device)
    stream: Stream = gpu.stream
    return stream


def set_stream(stream: Stream | None) -> None:
    if stream is not None and stream is not gpu.stream:
        gpu.thread.stream = stream


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._outer = current_stream()
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer if self.stream else None)


def synchronize(device: Any = None) -> None:
    check_device(device)
    _wait_for_all_streams("torch.cuda.synchronize")


def _wait_for_all_streams(name: str, operator: str = "") -> None:
    for queue in {gpu.current, *gpu.captures}:
        gpu.allow_wait(queue, is_flagged=False)
    gpu.wait(name, [queue.mark() for queue in gpu.queues], operator=operator)


class Event(Unsupported):
    torchs = torch.cuda.Event

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        if interprocess or external:
            raise unsupported("an interprocess or external event")
        self._is_timed = enable_timing
        self._mark: Mark | None = None

    @property
    def device(self) -> torch.device | None:
        return CUDA if self._mark else None

    def record(self, stream: Stream | None = None) -> None:
        self._mark = gpu.record((stream or current_stream()).queue, is_timed=self._is_timed)

    def wait(self, stream: Stream | None = None) -> None:
        if mark := self._mark_to_wait_for():
            gpu.make_wait((stream or current_stream()).queue, mark)

    def query(self) -> bool:
        mark = self._mark_to_wait_for()
        return mark is None or query("Event.query", mark)

    def synchronize(self) -> None:
        if mark := self._mark_to_wait_for():
            gpu.is_reached(mark)  # which refuses a captured event
            gpu.wait("Event.synchronize", [mark])

    def _mark_to_wait_for(self) -> Mark | None:
        if self._mark is None and gpu.listener:
            gpu.listener.on_unrecorded_event()
        return self._mark

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self._mark and end_event._mark):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        gpu.tidy()
        ms = (end_event._mark.time - self._mark.time) / 1e6
        return gpu.listener.elapsed_ms(self._mark, end_event._mark, ms) if gpu.listener else ms


class _OfAnyDevice(type):
    """`torch.Stream` and `torch.Event` give ours, unless they are asked for another device."""

    plain: type
    ours: type

    def __call__(cls, device: Any = None, **options: Any) -> Any:
        if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
            return cls.plain(device, **options)
        check_device(device)
        return cls.ours(**options)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.plain | cls.ours)


OF_ANY_DEVICE = {
    each.__name__: _OfAnyDevice(each.__name__, (), {"plain": getattr(torch, each.__name__), "ours": each})
    for each in (Stream, Event)
}

_pools = count(1)


def graph_pool_handle() -> tuple[int, int]:
    """A graph here keeps its own memory alive, so sharing a pool changes nothing."""
    return 0, next(_pools)


class CUDAGraph(Unsupported):
    torchs = torch.cuda.CUDAGraph

    def __init__(self, keep_graph: bool = False) -> None:
        self._capture: Capture | None = None
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if self._capture:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a "
                "new instance."
            )
        if current_stream() == default_stream():
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. (However, after capture, it's ok to "
                "replay them on the default stream.)"
            )
        gpu.allow_wait(gpu.current, is_flagged=False)
        gpu.captures[gpu.current] = Capture({gpu.current: Order()})

    def capture_end(self) -> None:
        capture = gpu.captures.get(gpu.current)
        if not capture or next(iter(capture.orders)) is not gpu.current:
            raise RuntimeError("Capture must end on the same stream it began on.")
        for queue in capture.orders:
            del gpu.captures[queue]
        if capture.is_invalid:
            raise cuda_error("operation failed due to a previous error during capture")
        known = capture.orders[gpu.current].clock_at_end()
        if any(order.n_ops > known.get(order.number, 0) for order in capture.orders.values()):
            raise cuda_error("capturing stream has unjoined work")
        if not capture.nodes:
            advice = (
                "This usually means that the graph was attempted to be captured on wrong device or stream."
            )
            warnings.warn(f"The CUDA Graph is empty. {advice}", stacklevel=4)
        self._capture = capture

    def replay(self) -> None:
        """Its branches run one after the other, which is one of the orders that a GPU may choose."""
        if not (capture := self._capture):
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if gpu.current in gpu.captures:
            raise unsupported("replaying a graph while another is captured")
        with nullcontext() if capture.settings_seen <= {settings.current()} else gpu.running_at_once():
            gpu.launch("CUDAGraph.replay", lambda: [work for work, _ in capture.nodes], capture)

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return self._pool


@cache
def _capture_stream() -> Stream:
    return Stream(_name="the capture stream")


@contextmanager
def graph(
    cuda_graph: CUDAGraph, pool: Any = None, stream: Stream | None = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    _wait_for_all_streams("torch.cuda.graph", "capture")
    with StreamContext(stream or _capture_stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
