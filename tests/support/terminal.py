"""Runs a command in a pseudo-terminal, and reads its screen."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time
from contextlib import contextmanager

import pyte

from support.commands import COMMAND

PATIENCE_S = 200  # only so that a failure ends; nothing is timed


class Terminal:
    def __init__(self, arguments, environment):
        self.fd, self.theirs = pty.openpty()
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.modes, self.screen, self.output = termios.tcgetattr(self.theirs), pyte.Screen(80, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        environment = {
            k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "CI")
        } | environment
        files = dict.fromkeys(["stdin", "stdout", "stderr"], self.theirs)
        self.process = subprocess.Popen(
            list(map(str, arguments)), **files, env=environment | {"TERM": "xterm"}
        )

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition() or (select.select([self.fd], [], [], 0)[0] and self.process.poll() is not None):
            assert time.monotonic() < deadline, "\n".join(self.screen.display)
            if select.select([self.fd], [], [], 0.05)[0]:
                self._stream.feed(chunk := os.read(self.fd, 1 << 16))
                self.output += chunk

    def press(self, keys):
        os.write(self.fd, keys.encode())

    def see(self, text):
        self.wait(lambda: any(text in line for line in self.screen.display))

    def ends_with(self):
        self.wait(lambda: self.process.poll() is not None)
        return self.process.returncode

    @property
    def is_restored(self):
        left = self.output.rfind(b"\x1b[?1049l") > self.output.rfind(b"\x1b[?1049h")
        return left and not self.screen.cursor.hidden and termios.tcgetattr(self.theirs)[:4] == self.modes[:4]


@contextmanager
def terminal(*arguments, command=COMMAND, **environment):
    opened_terminal = Terminal([*command, *arguments], environment)
    try:
        yield opened_terminal
    finally:
        opened_terminal.process.kill()
        opened_terminal.process.wait()
