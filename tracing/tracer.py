"""What the host and the streams report to. This tracer, the default, records nothing; see `recorder.py`."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from streamscope.tracing.records import CallKind, OpInfo, Place, Record, SequencePart, StreamOpened

Deferred = Callable[[], Record]  # a record that takes work, which is done while the host waits


class Times(NamedTuple):
    """When the operations that have finished since the last reading ran, on the monotonic clock."""

    starts_and_ends: list[int]
    clock_error: int = 0
    bytes_and_flops: Sequence[int] = ()  # of each, if the table of operations does not have them


class StreamLog:
    """What the host has put on one stream, and the collector has not yet reported."""

    def __init__(self, number: int, read_times: Callable[[], Times]) -> None:
        self.number = number
        self.read_times = read_times
        # Operations as indices into the table, with the clock before their first launch and after each.
        self.launches: deque[tuple[Sequence[int], list[int]]] = deque()


class Tracer:
    """Every method does nothing, so that the engine's code is the same whether or not it is traced."""

    is_recording = False
    times_each_kernel = True  # of the present pass
    is_in_burst = False  # a hold will follow within a few tokens

    def now(self) -> int:
        """The time on the run's clock."""
        return 0

    def emit(self, record: Record | Deferred) -> None:
        pass

    def span(
        self, name: str, kind: CallKind = "other", awaited: tuple[Place, ...] = (), *, is_brief: bool = False
    ) -> AbstractContextManager[None]:
        """Marks a call on the host. The collector works during a wait, unless it is brief."""
        return nullcontext()

    def open_thread(self, name: str) -> Callable[[str | None], None]:
        """A lane for a helper of the host. It names what it begins, and gives None when that is done."""
        return lambda doing: None

    def holding(self) -> AbstractContextManager[None]:
        """Stops the run's clock. Nothing may be queued meanwhile."""
        return nullcontext()

    def follow(self, host_loop: Callable[..., object]) -> None:
        """Record this function's source, and from now on the line of it that makes each call."""

    def begin_pass(
        self,
        position: int,
        n_tokens: int,
        sequences: Sequence[SequencePart] = (),
        *,
        needs_each_kernel: bool = False,
    ) -> None:
        """What is enqueued from now on is the forward pass of these tokens."""

    def index_of(self, info: OpInfo) -> int:
        """An operation's place in the table."""
        return 0

    def open_stream(self, opened: StreamOpened, read_times: Callable[[], Times]) -> StreamLog | None:
        return None

    def launched(self, log: StreamLog, ops: Sequence[int], clock: list[int]) -> None:
        pass

    def close_stream(self, log: StreamLog) -> None:
        pass
