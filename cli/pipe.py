"""The pipe between us and a child process. The child inherits its end, so nobody else can connect to it."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
    from os import set_handle_inheritable as set_inheritable
else:
    from multiprocessing.connection import Connection
    from os import set_inheritable

INTERRUPT = b"interrupt"  # to a script's process
HOW_MANY_MORE = b"steps?\n"  # from it, after its records. The answer is a number


class Script(NamedTuple):
    """What a script's process is to run."""

    name: str
    arguments: list[str]
    is_module: bool
    device: str
    n_steps: int | None

    @property
    def path(self) -> Path:
        """A module is treated as a script in the current folder."""
        return Path(self.name)

    @property
    def runs_tests(self) -> bool:
        return self.path.name in ("pytest", "unittest")


def to_argument(end: Connection) -> str:
    set_inheritable(end.fileno(), True)
    return str(end.fileno())


def from_argument(argument: str) -> Connection:
    """Processes that the child starts do not get it, or they would keep it open after the child's end."""
    end: Connection = Connection(int(argument))
    set_inheritable(end.fileno(), False)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=end.close)
    return end
