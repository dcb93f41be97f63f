"""The records that a run emits. Everything on the screen is derived from these.

They are also the file format (docs/recordings.md): any change here needs a new version in `file.py`.

Times are nanoseconds on the run's clock: the host's monotonic clock, stopped while the engine is held.
Operations are numbered per stream from 0, in the order of their enqueue, which is also the order in
which they run.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from streamscope.common.switches import Value

OpKind = Literal["kernel", "upload", "download", "copy", "wait"]
StopReason = Literal["eos", "length", "context", "stopped"]
Freshness = Literal["fresh", "stale", "torn", "empty"]
Instants = Annotated[list[int], "written as differences"]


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
    variant: str = ""  # which KernelCode it runs

    @property
    def kernel_name(self) -> str:
        return self.kernel.removesuffix("_kernel")

    @property
    def title(self) -> str:
        match self.kind:
            case "download":
                return f"copy {self.name} to host"
            case "upload":
                return f"copy {self.name} to device"
            case "copy":
                return f"copy {self.name}"
        return self.name if self.layer is None else f"layer {self.layer} {self.name}"


class Place(NamedTuple):
    """The point in a stream that its first `n_ops` operations lead up to."""

    stream: int
    n_ops: int


class Call(NamedTuple):
    """A call on the host. One that blocks says which places it waits for."""

    name: str
    line: int | None = None  # in the host loop, for an outermost call
    awaited: tuple[Place, ...] = ()


# The setting


@dataclass(frozen=True)
class Status:
    """What the engine is busy with while it is not generating."""

    text: str
    fraction: float | None = None


@dataclass(frozen=True)
class RunInfo:
    """What is being run, and on what."""

    model: str
    dtype: str
    device: str
    machine: str
    software: str
    date: str
    n_layers: int
    bandwidth: float | None  # the device's, measured before the run, in GB/s
    timing: str  # how the device's times were taken, if that limits what they mean
    modelled: list[str]  # calls that block here only because they would on a GPU


@dataclass(frozen=True)
class Switched:
    """How the work is scheduled from now on."""

    time: int
    switches: dict[str, Value]
    device: str


@dataclass(frozen=True)
class HostLoop:
    """The source of what the host runs from now on."""

    time: int
    lines: list[str]


@dataclass(frozen=True)
class KernelCode:
    """One compiled variant of a kernel: its source and what became of it, by language."""

    variant: str
    constants: dict[str, str]
    listings: dict[str, str]


# The streams


@dataclass(frozen=True)
class StreamOpened:
    """The next stream. They are numbered from 0."""

    name: str


@dataclass(frozen=True)
class OpTable:
    """Entries to append to the table of operations."""

    entries: list[OpInfo]


@dataclass(frozen=True)
class Enqueued:
    """The next operations that the host put on a stream."""

    stream: int
    ops: list[int]  # indices into the table
    times: Instants
    costs: list[int]  # how long each launch took the host; a graph's first kernel has the cost of all


@dataclass(frozen=True)
class Finished:
    """The next operations that a stream completed."""

    stream: int
    times: Instants  # a start and an end for each
    clock_error: int = 0  # how far off these may be, if the device has its own clock


@dataclass(frozen=True)
class Dependency:
    """The operation that ends at `waiter` is a wait for `awaited`."""

    waiter: Place
    awaited: Place


@dataclass(frozen=True)
class Fault:
    """The call that the host is in reported a kernel's failure."""

    time: int
    message: str
    place: Place  # the faulty operation ends here; if not `is_exact`, the last that is known to have run
    is_exact: bool


# The host


@dataclass(frozen=True)
class Calls:
    """The host entered each call, or for None, left the innermost open one."""

    times: Instants
    calls: list[Call | None]


@dataclass(frozen=True)
class Asked:
    """An answer to this prompt begins."""

    time: int
    text: str


@dataclass(frozen=True)
class StepBegan:
    """A turn of the host loop, which will give the token at this position of the sequence."""

    time: int
    position: int
    n_prompt_tokens: int = 0


@dataclass(frozen=True)
class Pass:
    """The operations enqueued from now on are a forward pass over these tokens."""

    time: int
    position: int
    n_tokens: int


@dataclass(frozen=True)
class Read:
    """The host read its buffer, and got the results that were meant for the token at `position`."""

    time: int
    freshness: Freshness
    position: int | None


@dataclass(frozen=True)
class Token:
    """A token, the text that it adds, and the likeliest candidates if the host had the logits."""

    time: int
    id: int
    text: str
    candidates: list[tuple[str, float]]


@dataclass(frozen=True)
class Discarded:
    """The pass that was queued ahead, for the token at `position`, was not needed."""

    time: int
    position: int


@dataclass(frozen=True)
class Stopped:
    """The answer ended."""

    time: int
    reason: StopReason


# The recording itself


@dataclass(frozen=True)
class Held:
    """The engine waits for the viewer, with nothing queued and the clock stopped."""

    time: int


@dataclass(frozen=True)
class Resumed:
    """The clock goes on, after this many nanoseconds."""

    duration: int


@dataclass(frozen=True)
class Horizon:
    """What had happened by this time has been reported."""

    time: int


@dataclass(frozen=True)
class Refused:
    """The engine did not do what the viewer asked for, and goes on as before."""

    time: int
    message: str


@dataclass(frozen=True)
class Failed:
    """The run cannot go on."""

    message: str
    exit_code: int


Record = (
    Status | RunInfo | Switched | HostLoop | KernelCode
    | StreamOpened | OpTable | Enqueued | Finished | Dependency | Fault
    | Calls | Asked | StepBegan | Pass | Read | Token | Discarded | Stopped
    | Held | Resumed | Horizon | Refused | Failed
)  # fmt: skip
