"""The screen, seen from the engine's process: records go out, and commands come in."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from streamscope.cli.live.protocol import Allow, EngineCommand, Goodbye, decode_command
from streamscope.cli.terminal import Terminal
from streamscope.tracing import wire
from streamscope.tracing.records import Record, Status

_TIME_TO_TIDY_S = 0.4


class ScreenConnection:
    """The engine's end of the pipe. A thread listens, and the engine takes the commands between tokens."""

    def __init__(self, connection: Connection, terminal: Terminal | None) -> None:
        self._connection, self._terminal = connection, terminal
        self._sending = threading.Lock()
        self._allowed: int | None = 0  # tokens in all; None for any number
        self._commands: dict[type, EngineCommand] = {}  # of each kind, only the newest counts
        self._changed = threading.Condition()
        self._on_command: Callable[[EngineCommand], object] | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, records: list[Record]) -> None:
        with self._sending, suppress(OSError):  # if it has gone, `_listen` knows
            self._connection.send_bytes(wire.encode(records))

    def show_progress(self, text: str, fraction: float | None) -> None:
        self.send([Status(text, fraction)])

    @property
    def is_in_slow_motion(self) -> bool:
        return self._allowed is not None

    def wants_pause_after(self, n_tokens: int) -> bool:
        return bool(self._commands) or (self._allowed is not None and n_tokens >= self._allowed)

    def next_commands(self, n_tokens: int | None) -> list[EngineCommand]:
        """Waits for some. Gives none if the engine may go on after this many tokens."""
        with self._changed:
            while not self._commands and (n_tokens is None or self.wants_pause_after(n_tokens)):
                self._changed.wait()
            commands, self._commands = self._commands, {}
        return list(commands.values())

    def pass_commands_to(self, receiver: Callable[[EngineCommand], object]) -> None:
        """From now on as they come, on the listening thread."""
        with self._changed:
            self._on_command = receiver
            for command in self._commands.values():
                receiver(command)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while line := self._connection.recv_bytes():
                with self._changed:
                    match command := decode_command(line):
                        case Allow(n_tokens):
                            self._allowed = n_tokens
                        case Goodbye():
                            self._terminal = None
                        case _ if self._on_command:
                            self._on_command(command)
                        case _:
                            self._commands[type(command)] = command
                    self._changed.notify()
        if self._terminal:
            self._terminal.restore()
        # Nobody is watching any more. A download gets a moment to remove its unfinished file.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(_TIME_TO_TIDY_S)
        os.killpg(0, signal.SIGKILL)
