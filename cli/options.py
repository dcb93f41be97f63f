"""The options that several commands share, above all `watch` and `generate`."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import webencodings

from streamscope.analysis.cards import CARDS, card_named
from streamscope.common.defaults import DEFAULT_CONTEXT, DEFAULT_MODEL, DEFAULT_PROMPT
from streamscope.common.device_names import DEVICE_NAMES, DEVICE_NAMES_IN_WORDS
from streamscope.common.limits import check_prompt_size, largest_prompt
from streamscope.common.paths import short_path
from streamscope.common.switches import SWITCHES, EngineSwitches, Switch, Switches, flag
from streamscope.serving.access import Access

RECORDING_HELP = "a recording or a bundled one's name, a torch.profiler trace, or an Nsight Systems export"
_LARGEST_CONTEXT = 1 << 24  # past this, fp32 cannot tell one position from the next

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class RunOptions:
    """All that `watch` and `generate` were asked for. docs/commands.md explains each."""

    prompt: str = DEFAULT_PROMPT
    model: str = DEFAULT_MODEL
    revision: str | None = None
    random_weights: bool = False
    kernel: list[str] = field(default_factory=list)
    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    context: int = DEFAULT_CONTEXT
    system: str | None = None
    raw: bool = False
    max_tokens: int = 256
    ignore_eos: bool = False
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    trace: str | None = None
    draft_weights: str = "int4"
    switches: Switches = field(default_factory=Switches)

    @property
    def model_name(self) -> str:
        return short_path(self.model) + (" (random weights)" if self.random_weights else "")

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> "RunOptions":
        values = {name: getattr(arguments, name) for name in vars(cls())}
        values["switches"] = Switches(**{name: getattr(arguments, name) for name in SWITCHES})
        if arguments.draft_tokens and arguments.draft == "none":
            raise ValueError("--draft-tokens needs a draft: add --draft lookup, or --draft MODEL")
        try:
            if values["prompt"] == "-":
                values["prompt"] = _read_standard_input(values["context"])
            f"{values['prompt']}{values['system']}".encode()  # an argument keeps bad bytes, as surrogates
        except UnicodeError:
            raise ValueError("the prompt is not valid UTF-8: convert it, for example with iconv") from None
        return cls(**values)


@dataclass(frozen=True)
class ServeOptions:
    """What `serve` needs beyond `RunOptions`."""

    switches: EngineSwitches
    access: Access
    listener: int  # the socket's file descriptor
    max_waiting: int
    saves_text: bool
    traffic: str | None
    scheduler: str | None  # a learner's file
    is_recorded: bool  # for the screen or for a file


def _read_standard_input(n_ctx: int) -> str:
    if sys.stdin is None:
        raise ValueError("the prompt is -, but standard input is closed: pipe the text in")
    content = sys.stdin.buffer.read(largest_prompt(n_ctx) + 1)
    check_prompt_size(len(content), n_ctx)
    return str(webencodings.decode(content, "utf-8", errors="strict")[0])


def add_model_options(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Returns the function that adds more to their group."""
    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="ID_OR_FOLDER", help="a Hugging Face hub id, or a folder (default: %(default)s)")
    add("--revision", metavar="NAME", help="a branch, tag or commit of a hub model")
    add(
        "--random-weights",
        action="store_true",
        help="only the model's shapes: no weights to fetch, ids for text",
    )
    add(
        "--device",
        type=_device,
        metavar="auto|cuda[:N]|cpu|interpreter",
        help="auto is cuda if there is a GPU; cuda:0,cuda:1 puts a stage on each",
    )
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="auto is the checkpoint's")
    add(
        "--threads",
        type=count_up_to(1024),
        metavar="N",
        help="workers for each stream on cpu (default: the cores, shared among the stages)",
    )
    parser.set_defaults(**vars(RunOptions()))
    return add


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, "tokens that the KV cache holds")
    _add_text_options(parser)
    add_switches(parser, SWITCHES)
    parser.add_argument(
        "--draft-weights",
        choices=SWITCHES["weights"].offered,
        help="the format of a draft model (default: %(default)s, the fastest)",
    )


def add_engine_options(parser: argparse.ArgumentParser, meaning_of_context: str) -> None:
    add = add_model_options(parser)
    add(
        "--kernel",
        action="append",
        metavar="FILE",
        help="run your own kernel in place of ours; may be repeated",
    )
    add(
        "--context",
        type=count_up_to(_LARGEST_CONTEXT),
        metavar="N",
        help=f"{meaning_of_context} (default: %(default)s)",
    )
    parser.add_argument("--trace", metavar="FILE", help="save a recording, as the run goes")


def _add_text_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--max-tokens", type=positive_count, metavar="N", help="stop after this many (default: %(default)s)")
    add("--ignore-eos", action="store_true", help="go on when the model ends its answer")
    add("--temperature", type=_amount, metavar="T", help="0, the default, always takes the likeliest token")
    add("--top-k", type=_count, metavar="K", help="sample among the K likeliest (default: 0, all)")
    add(
        "--top-p",
        type=_number(float, "a number above 0 and at most 1", lambda p: 0 < p <= 1),
        metavar="P",
        help="sample among the likeliest whose probabilities reach P (default: 1)",
    )
    add("--seed", type=_count, metavar="N", help="repeat a sampled text (default: a new one each time)")


def add_switches(parser: argparse.ArgumentParser, switches: dict[str, Switch]) -> None:
    about = "Each changes what really executes. The default is first."
    add = parser.add_argument_group("switches", about).add_argument
    parser.set_defaults(**{name: switch.offered[0] for name, switch in switches.items()})
    for name, switch in switches.items():
        if switch.offered[0] is True:
            add(flag(name), action=argparse.BooleanOptionalAction, default=True, help=switch.meaning)
        elif switch.type is bool:
            add(flag(name), action="store_true", help=switch.meaning)
        elif switch.type is str and switch.unit:
            add(
                flag(name), metavar=f"{'|'.join(map(str, switch.offered))}|{switch.unit}", help=switch.meaning
            )
        elif switch.type is str:
            add(flag(name), choices=switch.offered, help=switch.meaning)
        else:
            number = _number(switch.type, switch.wanted, switch.accepts)
            add(flag(name), type=number, metavar=switch.unit, help=f"{switch.meaning} (default: %(default)g)")


def _number(kind: type[Number], wanted: str, accepts: Callable[[Number], bool]) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


positive_count = _number(int, "a whole number of at least 1", lambda n: n >= 1)
seconds = _number(float, "a number of seconds above 0", lambda x: 0 < x < math.inf)
_count = _number(int, "a whole number of at least 0", lambda n: n >= 0)
_amount = _number(float, "a number of at least 0", lambda x: 0 <= x < math.inf)


def count_up_to(most: int, least: int = 1) -> Callable[[str], int]:
    return _number(int, f"a whole number from {least} to {most}", lambda n: least <= n <= most)


def add_gpu_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu", type=_card, metavar="NAME", help=f"predict the times for this card: {', '.join(CARDS)}"
    )


def _card(text: str) -> str:
    try:
        return card_named(text.lower()).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _device(text: str) -> str:
    if not re.fullmatch(DEVICE_NAMES, text):
        raise argparse.ArgumentTypeError(f"must be {DEVICE_NAMES_IN_WORDS}, not {text!r}")
    return text
