"""The terminal: whether there is one, and restoring it after a screen that was killed."""

import os
import sys
from contextlib import suppress
from typing import NamedTuple

# Mouse, focus, paste and resize reports off; plain keys; wrapping and the cursor on; the first screen.
_RESET = b"\x1b[?1000;1003;1015;1006;1004;2004;2048l\x1b[<u\x1b[?7h\x1b[?25h\x1b[0m\x1b[?1049l"


def claim_terminal() -> bool:
    """Whether there is a terminal to draw on and to read keys from."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        return False
    if "JPY_PARENT_PID" in os.environ or "matplotlib_inline" in os.environ.get("MPLBACKEND", ""):
        return False  # a notebook's `!command` gets a pseudo-terminal, but nobody can press a key in it
    if sys.stdin is None:
        return False
    if not sys.stdin.isatty():  # the prompt came through a pipe
        try:
            os.dup2(os.open("/dev/tty", os.O_RDONLY), sys.stdin.fileno())
        except OSError:
            return False
    return True


class Terminal(NamedTuple):
    """The terminal's modes. If the screen's process is killed, the engine restores them."""

    fd: int
    modes: list[int]

    @classmethod
    def current(cls) -> "Terminal":
        import termios

        return cls(os.dup(sys.stdout.fileno()), termios.tcgetattr(sys.stdout)[:4])

    def restore(self) -> None:
        import termios

        with suppress(OSError, termios.error):
            os.write(self.fd, _RESET)
            now = termios.tcgetattr(self.fd)
            if not now[3] & termios.ISIG:  # no shell has set its own modes since
                termios.tcsetattr(self.fd, termios.TCSANOW, [*self.modes, *now[4:]])
