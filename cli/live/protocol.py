"""What the screen sends to the engine: a `Startup` on standard input, and then commands on a pipe.

Each is a line of JSON. The engine answers on the same pipe with records, as the lines of a recording.
"""

import json

import msgspec
from msgspec import Struct

from streamscope.cli.options import RunOptions, ServeOptions
from streamscope.cli.terminal import Terminal
from streamscope.common.switches import EngineSwitches, Switches

LISTENING = "Listening"  # a server's last `Status` before those that are its log


class Startup(Struct):
    options: RunOptions
    terminal: Terminal | None
    serving: ServeOptions | None = None


class Allow(Struct, tag=True):
    """Generate until there are so many tokens in all, and then hold. None is no limit."""

    n_tokens: int | None


class SetSwitches(Struct, tag=True):
    """Go on with these, from the next token. If the answer has ended, make it again with them."""

    switches: Switches


class Ask(Struct, tag=True):
    """Stop any answer, and begin the one to this question."""

    question: str
    afresh: bool  # as a new conversation


class Stop(Struct, tag=True):
    """End the answer."""


class Goodbye(Struct, tag=True):
    """The screen is closing in order, so the engine need not restore the terminal."""


# For a server. It also takes `Ask`, and `Stop` for what it has asked itself.


class SetEngineSwitches(Struct, tag=True):
    switches: EngineSwitches


class SendTraffic(Struct, tag=True):
    name: str | None  # None for the same as last time


class Close(Struct, tag=True):
    """End every request, and then the recording."""


EngineCommand = Allow | SetSwitches | Ask | Stop | Goodbye | SetEngineSwitches | SendTraffic | Close


def encode(message: Startup | EngineCommand) -> bytes:
    # Through `json`, which unlike msgspec can carry a file name that is not UTF-8.
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode_startup(line: bytes) -> Startup:
    return msgspec.convert(json.loads(line), Startup)


def decode_command(line: bytes) -> EngineCommand:
    command: EngineCommand = msgspec.convert(json.loads(line), EngineCommand)
    return command
