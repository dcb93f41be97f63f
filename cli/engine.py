"""The engine's process: generates, sends records down a socket, and holds when told to."""

import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from streamscope.cli.failures import describe
from streamscope.cli.options import RunOptions
from streamscope.tracing import wire
from streamscope.tracing.records import Record, Status


class Viewer:
    """The other end of the socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._allowed: int | None = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, records: list[Record]) -> None:
        with self._sending:
            self._connection.sendall(wire.encode(records))

    def show_progress(self, text: str, fraction: float | None) -> None:
        self.send([Status(text, fraction)])

    def allows_more_than(self, n_tokens: int) -> bool:
        return self._allowed is None or n_tokens < self._allowed

    def wait_for_more_than(self, n_tokens: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.allows_more_than(n_tokens))

    def _listen(self) -> None:
        with suppress(OSError):
            for line in self._connection.makefile("rb"):
                with self._changed:
                    self._allowed = json.loads(line)
                    self._changed.notify()
        os.killpg(0, signal.SIGKILL)  # nobody is watching any more, whatever this process is in the middle of


def _run(options: RunOptions, viewer: Viewer) -> None:
    viewer.show_progress("Importing torch and Triton", None)
    from streamscope.cli.prepare import prepared

    with prepared(options, viewer.show_progress, viewer.send) as (generation, _):
        viewer.wait_for_more_than(0)
        for n_tokens, _piece in enumerate(generation, 1):
            # Slow motion stretches the playback, never the work: full speed, then a hold between tokens.
            if not generation.stop and not viewer.allows_more_than(n_tokens):
                with generation.tracer.waiting("hold"):
                    viewer.wait_for_more_than(n_tokens)


def main() -> None:
    viewer = Viewer(socket.socket(fileno=int(sys.argv[1])))
    try:
        _run(RunOptions(**json.load(sys.stdin)), viewer)
    except Exception as error:
        viewer.send([describe(error)])


if __name__ == "__main__":
    main()
