"""What a profile says, in the same words for every format. Times are nanoseconds on the file's clock."""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from streamscope.tracing.records import CallKind, HostMemory, OpKind

MOST_EVENTS = 5_000_000

ThreadId = tuple[int | str, int | str]  # its process, and itself
# The profiler gives a call and the work that it queued one number, which rises from call to call.
# Each process counts for itself, so this is the process and that number.
Correlation = tuple[int, int]


class ProfileError(ValueError):
    """The message goes on from the file's name."""


def bounded(number: int | Decimal) -> int:
    """Nanoseconds since 1970 are well within this."""
    if not -(2**62) < number < 2**62:
        raise ValueError("a number is out of range")
    return int(number)


class HostEvent(Struct, gc=False, eq=False):
    kind: CallKind
    name: str
    begin: int
    end: int
    correlation: Correlation | None = None


class StreamId(NamedTuple):
    process: int
    device: int
    number: int


class DeviceEvent(Struct, gc=False):
    """A kernel, a copy or a memset."""

    kind: OpKind
    name: str
    stream: StreamId
    start: int
    end: int
    correlation: Correlation | None
    grid: tuple[int, int, int] = (0, 0, 0)
    bytes: int = 0
    memory: HostMemory = ""


class Target(NamedTuple):
    """What a call that synchronizes was about, as far as the file says."""

    device: int
    stream: int | None  # which the host waits for, or which itself waits for an event
    event_stream: int | None = None  # on which the event was recorded
    event_record: Correlation | None = None  # the call that recorded it


@dataclass
class Profile:
    tool: str
    platform: str = "cuda"
    date: str = ""
    gpus: dict[int, str] = field(default_factory=dict)
    threads: dict[ThreadId, list[HostEvent]] = field(default_factory=lambda: defaultdict(list))
    work: list[DeviceEvent] = field(default_factory=list)
    targets: dict[Correlation, Target] = field(default_factory=dict)
    # When the driver itself reported a full queue, as (begin, end).
    full_queues: list[tuple[int, int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
