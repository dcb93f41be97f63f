"""The switches: each is one step away from llama.cpp's behaviour, and changes what really executes."""

from dataclasses import dataclass, replace
from numbers import Integral

Value = str | bool | int | float

CHOICES = {
    "sync": ("on-read", "every-op", "never"),
    "copy": ("async", "pageable", "blocking"),
    "launch": ("auto", "eager", "graph"),
    "sample": ("host", "device", "ahead"),
}
MEANINGS = {
    "sync": "when the host waits: at the read, after each operation, or never",
    "copy": "how results reach the host: behind its back, into pageable memory, or after a wait",
    "launch": "a token's kernels one by one, or in one call; auto is graph on cuda",
    "sample": "who picks the token; ahead also queues the next one before the host reads this one",
    "fuse": "fold the small kernels into the matrix products",
    "copy_stream": "copy the results on a second stream, behind an event",
    "stages": "split the layers over this many streams",
    "ubatch": "cut a prompt into micro-batches of this many tokens",
    "host_work": "milliseconds that the host spends elsewhere after each decode",
    "launch_cost": "microseconds of host time added to each launch",
}
_LONGEST_DELAY = 100_000


@dataclass(frozen=True)
class Switches:
    sync: str = "on-read"
    copy: str = "async"
    launch: str = "auto"
    sample: str = "host"
    fuse: bool = False
    copy_stream: bool = False
    stages: int = 1
    ubatch: int = 512
    host_work: float = 0
    launch_cost: float = 0

    def __post_init__(self) -> None:
        self._check_values()
        if (self.sync, self.launch) == ("every-op", "graph"):
            raise ValueError(
                "sync every-op cannot go with launch graph: a graph is one launch, so the host cannot "
                "wait between its kernels. Use launch eager."
            )
        if self.sync == "never" and (self.copy, self.sample) != ("async", "host"):
            raise ValueError(
                "sync never needs copy async and sample host: any other copy, and reading a token that "
                "the device sampled, would wait after all."
            )
        if self.sample == "ahead" and (self.copy, self.sync) != ("async", "on-read"):
            raise ValueError(
                "sample ahead needs copy async and sync on-read: a host that blocks while it enqueues "
                "cannot run ahead."
            )

    def _check_values(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        for name, value in [("fuse", self.fuse), ("copy_stream", self.copy_stream)]:
            if value not in (True, False):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        for name, value in [("stages", self.stages), ("ubatch (n_ubatch)", self.ubatch)]:
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        for name, value in [("host-work", self.host_work), ("launch-cost", self.launch_cost)]:
            if not 0 <= value <= _LONGEST_DELAY:
                raise ValueError(f"{name} must be a number from 0 to {_LONGEST_DELAY}, not {value!r}")

    def resolved(self, *, prefers_graphs: bool) -> "Switches":
        """With `auto` decided. A graph would hide what every-op and launch-cost are there to show."""
        if self.launch != "auto":
            return self
        is_graph = prefers_graphs and self.sync != "every-op" and not self.launch_cost
        return replace(self, launch="graph" if is_graph else "eager")


def flag(name: str, value: Value | None = None) -> str:
    """A switch as it is typed."""
    option = "--" + name.replace("_", "-")
    if value is None or value is True:
        return option
    if value is False:
        return f"no {option}"
    return f"{option} {value if isinstance(value, str) else f'{value:g}'}"


def flags(values: dict[str, Value]) -> str:
    """The switches that are not at their defaults. `launch` never is, once `auto` has been decided."""
    defaults = vars(Switches())
    return " ".join(flag(name, value) for name, value in values.items() if value != defaults.get(name))
