"""The pipe between us and a child process. The child inherits its end, so nobody else can connect to it."""

import os
import sys

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
    from os import set_handle_inheritable as set_inheritable
else:
    from multiprocessing.connection import Connection
    from os import set_inheritable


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
