"""The records that a run emits. Everything on the screen is derived from these.

They are also the file format (docs/recordings.md): any change here needs a new version in `file.py`.

Times are nanoseconds on the run's clock: the host's monotonic clock, stopped while the engine is held.
In another tool's profile, they count from its first event.
Operations are numbered per stream from 0, in the order of their enqueue, which is also the order in
which they run.
"""

import re
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

# A record may come from any file, so each number is checked against these limits as it is read.
LARGEST_NUMBER = 2**60  # so that sums of a few still fit 64 bits
Count = Annotated[int, Meta(ge=0, lt=LARGEST_NUMBER)]
Nanoseconds = Annotated[int, Meta(ge=0, lt=LARGEST_NUMBER)]
Amount = Annotated[float, Meta(ge=0, lt=LARGEST_NUMBER)]
Instants = list[int]  # a file holds their differences: see `wire.py`

# Where the records come from. What is shown depends on what a run has, and seldom on this.
RunKind = Literal["model", "profile", "script"]
OpKind = Literal["kernel", "upload", "download", "copy", "memset", "graph", "wait"]  # a graph timed as one
KernelFamily = Literal["product", "attention", "collective", "small"]
Pattern = Literal["", "irregular", "unaligned"]  # a use of memory that slows a GPU down
HostMemory = Literal["pageable", "pinned", ""]  # of an upload or a download, if it is known
StreamKind = Literal["compute", "stage", "copy"]  # a stage computes too, but is one of several
CallKind = Literal[
    # In our own loop. A drain is the wait before a hold, or at the end.
    "enqueue", "sample", "work", "drain", "other",
    # In anyone's program, from the outside in. "library" is Python code that is not the program's own.
    "step", "annotation", "function", "library", "operator", "api", "launch",
    # These block the host.
    "wait", "queue full", "pageable copy", "blocking copy", "implicit wait", "blocking launch",
]  # fmt: skip
StopReason = Literal["eos", "length", "context", "stopped"]
RequestState = Literal["waiting", "prompt", "decoding", "preempted", "length", "stop", "cancelled", "error"]
BlockRuns = list[tuple[Count, Count]]  # each is a first block, and how many
Freshness = Literal["fresh", "stale", "torn", "empty"]

DRAFT_STREAM = "draft"  # the name of a draft model's stream
TIMED_AS_ONE = "timed as one"  # in place of a kernel's name, where an operation stands for several
MODELLED = "CUDA is modelled on this CPU"  # how a script's note on its measured times begins
NOT_FUSED = "Compiled code ran eagerly"  # and the one on `torch.compile`
SLEEP, WAIT_FOR_THREAD = "time.sleep", "a wait for a thread"  # names of calls in a script
# The driver's own names for time that a call spent on loading or compiling kernels.
LOADS_CODE = re.compile(r"(Module|Function) Loading|Driver Compiler|\bJIT\b")
PROFILER_STEP = re.compile(r"ProfilerStep#\d+")  # the name of a call of the kind "step"


class _Record(Struct, tag=True, forbid_unknown_fields=True):
    """In a file, each record has the name of its class under "type"."""


class OpInfo(NamedTuple):
    """What an operation is. Sent once; each run of it is then just its index in the table."""

    kind: OpKind
    name: str
    layer: Count | None = None
    kernel: str = ""
    grid: tuple[Count, Count, Count] = (1, 1, 1)
    bytes: Count = 0
    flops: Count = 0
    bytes_per_position: Count = 0
    flops_per_position: Count = 0
    variant: str = ""  # which KernelCode it runs
    family: KernelFamily = "small"
    is_learners: bool = False  # a learner's kernel, in the place of one of ours
    memory: HostMemory = ""
    operator: str = ""  # torch's, which launched it
    full_name: str = ""  # as a profile gives it, if `name` is shorter
    n_kernels: Count = 1  # more if several were timed as one
    dtype: str = ""  # in which its FLOP are done, such as "tf32", if that is not the run's own
    pattern: Pattern = ""
    weights: Count = 0  # in a script, a number for the parameter that it reads. It tells equal layers apart

    @property
    def kernel_name(self) -> str:
        return self.kernel.removesuffix("_kernel")

    @property
    def n_launches(self) -> int:
        return 1 if self.kind == "graph" else self.n_kernels

    @property
    def title(self) -> str:
        match self.kind:
            case "upload" | "download" if self.memory:
                return f"copy {'from' if self.kind == 'upload' else 'to'} {self.memory} host memory"
            case "download" if not self.name:
                return "copy to host"
            case "upload" if not self.name:
                return "copy to device"
            case "download":
                return f"copy {self.name} to host"
            case "upload":
                return f"copy {self.name} to device"
            case "copy":
                return f"copy {self.name}"
        return self.name if self.layer is None else f"layer {self.layer} {self.name}"


class Place(NamedTuple):
    """The point in a stream that its first `n_ops` operations lead up to."""

    stream: Count
    n_ops: Count


class SequencePart(NamedTuple):
    """The tokens of one sequence in a batch."""

    sequence: Count
    position: Count  # of the first
    n_tokens: Count


class EventCost(NamedTuple):
    """What it costs to record one of the events that time a GPU's operations."""

    host: Nanoseconds
    device: Nanoseconds


class Call(NamedTuple):
    """A call on the host. One that blocks says which places it waits for."""

    name: str
    line: Count | None = None  # in the host loop, for an outermost call
    awaited: tuple[Place, ...] = ()
    kind: CallKind = "other"
    source: str = ""  # of Python code, as file:line
    is_inferred: bool = False  # the profile does not say what it waited for
    library: str = ""  # in a script: the file:line of a library through which the call was made


# The setting


class Status(_Record):
    """What the engine is busy with while it is not generating."""

    text: str
    fraction: Amount | None = None


class RunInfo(_Record):
    """What is being run, and on what."""

    model: str
    dtype: str
    device: str
    machine: str
    software: str
    date: str
    n_layers: Count
    bandwidth: Amount | None  # the device's, measured before the run, in GB/s
    timing: str  # how the device's times were taken, if that limits what they mean
    modelled: list[str]  # calls that block here only because they would on a GPU
    kind: RunKind = "model"
    event_cost: EventCost | None = None  # if the times are intervals between events
    predicted_for: str | None = None  # a card. Then all the times are predictions, and none was measured
    host_range: tuple[Amount, Amount] = (1, 1)  # a predicted host's times may be off by these factors


class Note(_Record):
    """Something that the records do not show, or that makes them less exact."""

    text: str


class Switched(_Record):
    """How the work is scheduled from now on."""

    time: Nanoseconds
    switches: dict[str, str | bool | Count | Amount]
    device: str


class HostLoop(_Record):
    """The source of what the host runs from now on."""

    time: Nanoseconds
    lines: list[str]
    name: str = ""  # of the function, if it is one
    file: str = ""
    first_line: Count = 0  # the number of `lines[0]` in the file


class SourceFile(_Record):
    """A script, or a module beside it. A call's `source` names a line of it. It is for the live screen."""

    name: str
    lines: list[str]


class SourceLines(_Record):
    """What a file holds in place of a `SourceFile`: a statement that launched or waited, by line number."""

    name: str
    lines: list[tuple[Count, str]]
    ok_lines: list[Count] = []  # those that `# streamscope: ok` is for


class KernelCode(_Record):
    """One compiled variant of a kernel: its source and what became of it, by language."""

    variant: str
    constants: dict[str, str]
    listings: dict[str, str]


# The streams


class StreamOpened(_Record):
    """The next stream. They are numbered from 0."""

    name: str
    kind: StreamKind = "compute"
    device: str = ""  # if there are several
    may_overlap: bool = False  # a GPU can start a kernel just before the last one ends


class OpTable(_Record):
    """Entries to append to the table of operations."""

    entries: list[OpInfo]


class Enqueued(_Record):
    """The next operations that the host put on a stream."""

    stream: Count
    ops: list[Count]  # indices into the table
    times: Instants
    costs: list[Nanoseconds]  # how long each launch took the host; a graph's first kernel has the cost of all
    # For work that differs from launch to launch: what each adds to its entry in the table. Or empty.
    bytes: list[Count] = []
    flops: list[Count] = []


class LaunchTimes(_Record):
    """Operations whose time in `Enqueued` is only the latest at which they can have joined the queue.

    Each has its number, and when its launch really began, or None if that was not recorded.
    """

    stream: Count
    launches: list[tuple[Count, Nanoseconds | None]]


class Finished(_Record):
    """The next operations that a stream completed."""

    stream: Count
    times: Instants  # a start and an end for each
    clock_error: Nanoseconds = 0  # how far off these may be, if the device has its own clock
    # In a script, these take the place of the two in `Enqueued`: only running a Triton kernel shows them.
    bytes: list[Count] = []
    flops: list[Count] = []


class Dependency(_Record):
    """The operation that ends at `waiter` is a wait for `awaited`, or cannot start before it."""

    waiter: Place
    awaited: Place


class Unexplained(_Record):
    """There was work to finish, but a profile shows none running. It probably lacks that work."""

    time: Nanoseconds
    end: Nanoseconds


class Fault(_Record):
    """The call that the host is in reported a kernel's failure."""

    time: Nanoseconds
    message: str
    place: Place  # the faulty operation ends here; if not `is_exact`, the last that is known to have run
    is_exact: bool


# The host


class ThreadOpened(_Record):
    """The next thread of the host. They are numbered from 0, and a run that opens none has only thread 0."""

    name: str


class Calls(_Record):
    """The host entered each call, or for None, left the innermost open one."""

    times: Instants
    calls: list[Call | None]
    thread: Count = 0
    own: list[Nanoseconds] = []  # a script's own time from the entry before to each: see `own_time.py`


class Printed(_Record):
    """A script wrote this to its standard output or error."""

    time: Nanoseconds
    text: str


class Race(_Record):
    """Two lines of a script use the same memory, and nothing orders them. Each line is a file:line."""

    first: str
    second: str
    first_time: Nanoseconds
    time: Nanoseconds
    message: str
    is_warning: bool = False  # the second frees memory that the first may still be using


class Unchecked(_Record):
    """The check for races was incomplete in this run. The message is a sentence that says where and why."""

    message: str


class Asked(_Record):
    """An answer to this prompt begins."""

    time: Nanoseconds
    text: str
    sequence: Count = 0


class StepBegan(_Record):
    """A turn of the host's loop. Our own loops say when; in any other, `analysis/find_steps.py` finds out."""

    time: Nanoseconds
    position: Count = 0  # of the token that it will give, if it gives just one
    n_prompt_tokens: Count = 0
    name: str = ""  # of the program's own mark
    is_partial: bool = False  # it is no turn, but the set-up before the loop or after it


class Pass(_Record):
    """The operations enqueued from now on are a forward pass over these tokens."""

    time: Nanoseconds
    position: Count
    n_tokens: Count
    is_timed_by_kernel: bool = True
    sequences: list[SequencePart] = []  # if it has several. Then `n_tokens` is their sum, and `position` is 0


class Read(_Record):
    """The host read its buffer, and got the results that were meant for the token at `position`."""

    time: Nanoseconds
    freshness: Freshness
    position: Count | None


class Token(_Record):
    """A token, the text that it adds, and the likeliest candidates if the host had the logits."""

    time: Nanoseconds
    id: Count | None  # None for a step that chose no token, or none that the recorder saw
    text: str
    candidates: list[tuple[str, Amount]]
    sequence: Count = 0


class Guessed(_Record):
    """Guesses, which the next pass checks. The step's tokens begin with those that are kept."""

    time: Nanoseconds
    texts: list[str]
    n_kept: Count


class Discarded(_Record):
    """The pass that was queued ahead, for the token at `position`, was not needed."""

    time: Nanoseconds
    position: Count


class Stopped(_Record):
    """The answer ended."""

    time: Nanoseconds
    reason: StopReason


# The serving engine


class Arrived(_Record):
    """The engine took in a request. It came at `since`, and has waited for the end of a step."""

    time: Nanoseconds
    sequence: Count
    since: Nanoseconds
    n_tokens: Count  # of its prompt
    text: str
    is_private: bool = False  # somebody else's. A file holds neither its text nor its tokens' ids


class Moved(_Record):
    """A request is in this state from now on."""

    time: Nanoseconds
    sequence: Count
    state: RequestState
    n_cached: Count = 0  # tokens of its prompt that it found in the prefix cache


class Blocks(_Record):
    """The paged cache from now on. A block that is not named here is free."""

    time: Nanoseconds
    n_blocks: Count
    tables: list[tuple[Count, BlockRuns]]  # by sequence
    shared: BlockRuns
    cached: BlockRuns


# The recording itself


class Held(_Record):
    """The engine waits for the screen, with nothing queued and the clock stopped."""

    time: Nanoseconds


class Resumed(_Record):
    """The clock goes on, after this many nanoseconds."""

    duration: Nanoseconds


class Collected(_Record):
    """The recorder read and encoded records, which took as much processor time as lies between these."""

    time: Nanoseconds
    end: Nanoseconds


class Horizon(_Record):
    """What had happened by this time has been reported."""

    time: Nanoseconds


class Refused(_Record):
    """The engine did not do what the screen asked for, and goes on as before."""

    time: Nanoseconds
    message: str


class Failed(_Record):
    """The run cannot go on."""

    message: str
    exit_code: Count


class CutShort(_Record):
    """The records stop before the run's end. The cause is a clause, such as "the script was killed"."""

    cause: str


class Ended(_Record):
    """The last record of a whole recording."""


Record = (
    Status | RunInfo | Note | Switched | HostLoop | SourceFile | SourceLines | KernelCode
    | StreamOpened | OpTable | Enqueued | LaunchTimes | Finished | Dependency | Unexplained | Fault
    | ThreadOpened | Calls | Printed | Race | Unchecked
    | Asked | StepBegan | Pass | Read | Token | Guessed | Discarded | Stopped | Arrived | Moved | Blocks
    | Held | Resumed | Collected | Horizon | Refused | Failed | CutShort | Ended
)  # fmt: skip
