"""The screen, seen from the engine's process: records go out, and wishes come in."""

import json
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from streamscope.cli.terminal import Terminal
from streamscope.tracing import wire
from streamscope.tracing.records import Record, Status

_TIME_TO_TIDY_S = 0.4


class Viewer:
    """The other end of the socket. Its wishes are the keywords of `Engine.send` in visualizer/live.py."""

    def __init__(self, connection: socket.socket, terminal: Terminal | None) -> None:
        self._connection, self._terminal = connection, terminal
        self._sending = threading.Lock()
        self._allowed: int | None = 0  # tokens in all; None for any number
        self._wishes: dict[str, Any] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, records: list[Record]) -> None:
        with self._sending, suppress(OSError):  # if it has gone, `_listen` knows
            self._connection.sendall(wire.encode(records))

    def show_progress(self, text: str, fraction: float | None) -> None:
        self.send([Status(text, fraction)])

    def wants_pause_after(self, n_tokens: int) -> bool:
        return bool(self._wishes) or (self._allowed is not None and n_tokens >= self._allowed)

    def next_wishes(self, n_tokens: int | None) -> dict[str, Any]:
        """Waits for some. Gives none if the engine may go on after this many tokens."""
        with self._changed:
            while not self._wishes and (n_tokens is None or self.wants_pause_after(n_tokens)):
                self._changed.wait()
            wishes, self._wishes = self._wishes, {}
        return wishes

    def _listen(self) -> None:
        with suppress(OSError):
            for line in self._connection.makefile("rb"):
                with self._changed:
                    wishes = json.loads(line)
                    if wishes.pop("goodbye", False):
                        self._terminal = None
                    self._allowed = wishes.pop("allow", self._allowed)
                    self._wishes = self._wishes | wishes
                    self._changed.notify()
        if self._terminal:
            self._terminal.restore()
        # Nobody is watching any more. A download gets a moment to remove its half of a file.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(_TIME_TO_TIDY_S)
        os.killpg(0, signal.SIGKILL)
