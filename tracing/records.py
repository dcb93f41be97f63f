"""The records that a run emits. Everything on the screen is derived from these.

Times are nanoseconds on the host's monotonic clock. Operations are numbered per stream in the order
of their enqueue, which is also the order in which they finish.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

OpKind = Literal["kernel", "upload", "download", "copy", "wait"]
StopReason = Literal["eos", "length", "context"]


class OpInfo(NamedTuple):
    """What an operation is. Sent once; each run of it is then just its index in the table."""

    kind: OpKind
    name: str
    layer: int | None = None
    kernel: str = ""
    grid: tuple[int, int, int] = (1, 1, 1)
    bytes: int = 0
    flops: int = 0
    bytes_per_position: int = 0
    flops_per_position: int = 0


@dataclass(frozen=True)
class Status:
    """What the engine is busy with before the run starts."""

    text: str
    fraction: float | None = None


@dataclass(frozen=True)
class RunInfo:
    """What is being run, on what, and by which host code."""

    model: str
    device: str
    device_description: str
    dtype: str
    timing: str  # how the device's times were taken, if that limits what they mean
    prompt: str
    host_source: list[str]  # the generation loop; a span's line is an index into it


@dataclass(frozen=True)
class Switches:
    """How the work is scheduled, by each switch's name."""

    values: dict[str, str | int | float | bool]


@dataclass(frozen=True)
class OpTable:
    """Entries to append to the table of operations."""

    entries: list[OpInfo]


@dataclass(frozen=True)
class Enqueued:
    """The next operations that the host put on a stream."""

    stream: int
    ops: list[int]  # indices into the table
    times: list[int]


@dataclass(frozen=True)
class Finished:
    """The next operations that a stream completed."""

    stream: int
    starts: list[int]
    ends: list[int]
    clock_error: int = 0  # how far off these times may be, if the device has its own clock


@dataclass(frozen=True)
class SpanBegin:
    """The host entered a call. Spans nest."""

    time: int
    name: str
    line: int | None = None


@dataclass(frozen=True)
class SpanEnd:
    """The host left the innermost open call."""

    time: int


@dataclass(frozen=True)
class Pass:
    """The operations enqueued from now on are a forward pass over these tokens."""

    time: int
    position: int
    n_tokens: int


@dataclass(frozen=True)
class Token:
    """A sampled token, the text that it adds, and the likeliest candidates with their probabilities."""

    time: int
    id: int
    text: str
    candidates: list[tuple[str, float]]


@dataclass(frozen=True)
class Horizon:
    """Everything that had happened by this time has been reported."""

    time: int


@dataclass(frozen=True)
class Stopped:
    """Generation ended."""

    time: int
    reason: StopReason


@dataclass(frozen=True)
class Failed:
    """The run cannot go on."""

    message: str
    exit_code: int


Record = (
    Status
    | RunInfo
    | Switches
    | OpTable
    | Enqueued
    | Finished
    | SpanBegin
    | SpanEnd
    | Pass
    | Token
    | Horizon
    | Stopped
    | Failed
)
