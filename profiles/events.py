"""What a profile says, in the same words for every format. Times are nanoseconds on the file's clock."""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple, Self

from msgspec import Raw, Struct

from streamscope.profiles.amounts import Amount
from streamscope.tracing.records import CallKind, HostMemory, OpKind

MOST_EVENTS = 5_000_000
NOT_FROM_A_GPU = "Not from a GPU: streamscope modelled CUDA on a CPU, and the times are that CPU's."

ThreadId = tuple[int, int | str]  # its process, and itself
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
    process: int = 0
    args: Raw = Raw(b"{}")  # an operator's, as JSON. Few of them are needed


class Overhead(NamedTuple):
    """A delay that the driver itself reports, inside some call."""

    name: str
    begin: int
    end: int
    thread: ThreadId | None


class Gpu(NamedTuple):
    number: int  # the machine's, if the file has it. A process may know the GPU by another
    name: str

    @classmethod
    def one_of(cls, number: int, names: set[str]) -> Self:
        """It has no name unless that is certain."""
        return cls(number, min(names) if len(names) == 1 else "")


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
    amount: Amount | None = None  # a kernel's, if its operator has shapes


class Target(NamedTuple):
    """What a call that synchronizes was about, as far as the file says."""

    device: int
    stream: int | None  # which the host waits for, or which itself waits for an event
    event_stream: int | None = None  # on which the event was recorded
    event_record: Correlation | None = None  # the call that recorded it


@dataclass
class Profile:
    tool: str
    platform: str = "cuda"  # "cpu" if it is from `streamscope run` with no GPU
    date: str = ""
    gpus: dict[StreamId, Gpu] = field(default_factory=dict)
    processes: dict[int, str] = field(default_factory=dict)  # the pid of each, as the file writes it
    threads: dict[ThreadId, list[HostEvent]] = field(default_factory=lambda: defaultdict(list))
    work: list[DeviceEvent] = field(default_factory=list)
    targets: dict[Correlation, Target] = field(default_factory=dict)
    # Only from `streamscope run`, which says how each launch blocked, if it did.
    blocked: dict[Correlation | None, CallKind] = field(default_factory=dict)
    overheads: list[Overhead] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    n_damaged: int = 0
    first_damage: str = ""

    def leave_out(self, damage: str) -> None:
        self.n_damaged += 1
        self.first_damage = self.first_damage or damage

    def refusal(self, cause: str) -> ProfileError:
        return ProfileError(f"is damaged at {self.first_damage}, and {cause}" if self.n_damaged else cause)
