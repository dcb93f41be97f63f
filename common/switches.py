"""The switches: each is one step away from llama.cpp's behaviour, and changes what really executes.

A field of `Switches` is the one description of a switch. Its option, its row in the screen's dialog and the
check of its value are all made from that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, NamedTuple

SwitchValue = str | bool | int | float
_LONGEST_DELAY = 100_000


class Switch(NamedTuple):
    """What the option, the dialog and the check know about one switch."""

    meaning: str
    offered: tuple[SwitchValue, ...]  # in the dialog, with the default first
    type: Any
    wanted: str  # what `accepts` accepts, in words
    accepts: Callable[[Any], bool]
    unit: str = ""  # of a number, in `--help`


def _field(switch: Switch) -> Any:
    return field(default=switch.offered[0], metadata={"switch": switch})


def _choice(meaning: str, *names: str) -> Any:
    return _field(Switch(meaning, names, str, f"one of {', '.join(map(repr, names))}", names.__contains__))


def _toggle(meaning: str, *, default: bool = False) -> Any:
    return _field(Switch(meaning, (default, not default), bool, "True or False", (False, True).__contains__))


def _count(meaning: str, *offered: int) -> Any:
    wanted = "a whole number of at least 1"
    return _field(
        Switch(meaning, offered, int, wanted, lambda n: isinstance(n, Integral) and int(n) >= 1, "N")
    )


def _count_up_to(meaning: str, most: int, *offered: int) -> Any:
    wanted = f"a whole number from 0 to {most}"
    return _field(Switch(meaning, offered, int, wanted, lambda n: n in range(most + 1), "K"))


def _name(meaning: str, unit: str, *offered: str) -> Any:
    wanted = f"{', '.join(offered)} or a {unit.lower()}"
    return _field(Switch(meaning, offered, str, wanted, lambda x: isinstance(x, str) and x != "", unit))


def _delay(meaning: str, unit: str, *offered: float) -> Any:
    wanted = f"a number from 0 to {_LONGEST_DELAY}"
    return _field(Switch(meaning, offered, float, wanted, lambda x: 0 <= x <= _LONGEST_DELAY, unit))


def described(switches: Any) -> dict[str, Switch]:
    """For one of the two classes below, or an object of it."""
    return {each.name: each.metadata["switch"] for each in fields(switches)}


def _check_each(switches: object) -> None:
    for name, switch in described(switches).items():
        if not switch.accepts(value := getattr(switches, name)):
            known_as = name.replace("ubatch", "ubatch (n_ubatch)")
            raise ValueError(f"{known_as} must be {switch.wanted}, not {value!r}")
        object.__setattr__(switches, name, switch.type(value))  # a recording cannot hold NumPy's numbers


@dataclass(frozen=True)
class Switches:
    """How a context does its work."""

    sync: str = _choice(
        "when the host waits: at the read, after each operation, or never", "on-read", "every-op", "never"
    )
    copy: str = _choice(
        "how results reach the host: while it goes on, into pageable memory, or after a wait",
        *("async", "pageable", "blocking"),
    )
    launch: str = _choice(
        "a token's kernels one by one, or in one call; auto is graph on cuda", "auto", "eager", "graph"
    )
    sample: str = _choice(
        "who picks the token; ahead also queues the next one before the host reads this one",
        *("host", "device", "ahead"),
    )
    fuse: bool = _toggle("fold the small kernels into the matrix products")
    copy_stream: bool = _toggle("copy the results on a second stream, behind an event")
    stages: int = _count("split the layers over this many streams", 1, 2, 3, 4)
    ubatch: int = _count("cut a prompt into micro-batches of this many tokens", 512, 128, 32, 8)
    host_work: float = _delay(
        "milliseconds that the host spends elsewhere after each decode", "MS", 0, 1, 5, 10, 20, 40
    )
    launch_cost: float = _delay("microseconds of host time added to each launch", "US", 0, 20, 50, 100, 200)
    weights: str = _choice(
        "quantize the weights as they are loaded, so that a token has fewer bytes to read",
        "auto",
        "int8",
        "int4",
    )
    draft: str = _name(
        "who guesses the next tokens, for one pass to check: a look-up in the text, or a smaller model",
        "MODEL",
        *("none", "lookup"),
    )
    draft_tokens: int = _count_up_to(
        "the guesses in a round; with 0 they follow how many are kept", 32, 0, 1, 3, 7
    )
    draft_sample: str = _choice(
        "a draft model's greedy guesses are all queued before one wait, or each is read by the host",
        *("ahead", "host"),
    )

    def __post_init__(self) -> None:
        _check_each(self)
        if self.draft != "none" and (self.sample != "host" or self.sync == "never"):
            raise ValueError(
                "a draft needs sample host, and cannot go with sync never: the host must read the logits of "
                "every guess before it knows what comes next."
            )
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

    def resolved(self, *, prefers_graphs: bool, n_gpus: int = 1) -> "Switches":
        """With `auto` decided, and a stage for each GPU."""
        if (stages := n_gpus if self.stages == 1 else self.stages) % n_gpus:
            raise ValueError(f"{n_gpus} GPUs cannot share {stages} stages evenly: use a multiple of {n_gpus}")
        is_graph = prefers_graphs and not self.concern_each_launch
        launch = self.launch if self.launch != "auto" else "graph" if is_graph else "eager"
        return replace(self, launch=launch, stages=stages)

    @property
    def concern_each_launch(self) -> bool:
        """A graph would hide what these two are there to show, and so would timing kernels together."""
        return self.sync == "every-op" or self.launch_cost > 0


@dataclass(frozen=True)
class EngineSwitches:
    """How the serving engine does its work. Each idea can be turned off, to measure what it is worth."""

    batching: str = _choice(
        "a request joins as soon as there is room, or only when the whole batch is done",
        "continuous",
        "static",
    )
    overlap: bool = _toggle("schedule and launch the next step while this one runs", default=True)
    prefix_cache: bool = _toggle("share and keep the blocks of prompts that begin alike", default=True)
    chunking: bool = _toggle("cut a long prompt, so that the other requests go on", default=True)
    launch: str = _choice("a step of single tokens in one call, or kernel by kernel", "graph", "eager")
    fuse: bool = _toggle("fold the small kernels into the matrix products")
    max_requests: int = _count("the most requests in a batch", 16, 1, 4, 64)
    step_tokens: int = _count("a step's budget of tokens", 512, 32, 128)
    cache_tokens: int = _count("the size of the KV cache, which all requests share", 16384, 144, 512, 2048)
    block_size: int = _count("the tokens in a block of the cache", 16, 32, 64)

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "EngineSwitches":
        for name in sorted(keywords.keys() - described(cls).keys()):
            is_of_context = name in SWITCHES or name in ("embeddings", "pooling")
            why = "does not combine with serving" if is_of_context else "is not a switch of the engine"
            raise ValueError(f"{name} {why}. The engine has: {', '.join(described(cls))}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        _check_each(self)
        if self.block_size < 16 or self.block_size.bit_count() > 1:  # attention's tile must fit into one
            raise ValueError(f"block_size must be a power of two, and at least 16, not {self.block_size}")

    @property
    def n_blocks(self) -> int:
        return -(-self.cache_tokens // self.block_size)


SWITCHES = described(Switches)


def flag(name: str, value: SwitchValue | None = None) -> str:
    """A switch as it is typed."""
    option = "--" + name.replace("_", "-")
    if value is None or value is True:
        return option
    if value is False:
        return f"--no-{option[2:]}" if vars(EngineSwitches()).get(name) else f"no {option}"
    return f"{option} {value if isinstance(value, str) else f'{value:g}'}"


def flags(values: dict[str, SwitchValue], device: str = "") -> str:
    """The switches that are not at their defaults. On a known device, what `auto` becomes is one."""
    defaults = vars(EngineSwitches() if "batching" in values else Switches())
    if device and "batching" not in values:
        needs_eager = values.get("sync") == "every-op" or values.get("launch_cost")
        defaults["launch"] = "graph" if device.startswith("cuda") and not needs_eager else "eager"
    return " ".join(flag(name, value) for name, value in values.items() if value != defaults.get(name))
