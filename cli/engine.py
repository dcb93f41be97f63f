"""The engine's process: generates, sends records down a socket, and holds or switches when told to."""

import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from streamscope.cli.failures import describe
from streamscope.cli.options import RunOptions
from streamscope.cli.terminal import Terminal
from streamscope.runtime.errors import OutOfDeviceMemoryError
from streamscope.tracing import wire
from streamscope.tracing.records import Record, Refused, Status
from streamscope.tracing.switches import Switches

if TYPE_CHECKING:
    from streamscope.llama.chat import Chat

_TIME_TO_TIDY_S = 0.4


class Viewer:
    """The other end of the socket. Its wishes are the keywords of `Engine.send` in visualizer/live.py."""

    def __init__(self, connection: socket.socket, terminal: Terminal | None) -> None:
        self._connection, self._terminal = connection, terminal
        self._sending = threading.Lock()
        self._allowed: int | None = 0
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
            self._changed.wait_for(
                lambda: self._wishes or (n_tokens is not None and not self.wants_pause_after(n_tokens))
            )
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


class Conversation:
    def __init__(self, chat: "Chat", viewer: Viewer, prompt: str) -> None:
        self._chat, self._viewer, self._tracer = chat, viewer, chat.ctx.device.tracer
        self._question: str | None = prompt
        self._is_afresh = False
        self._n_tokens = 0  # of all the answers

    def run(self) -> None:
        while True:
            with self._tracer.holding():
                while self._question is None:
                    self._obey(self._viewer.next_wishes(None))
                self._obey_until_allowed()
            question, self._question = self._question, None
            self._answer(question)

    def _answer(self, question: str) -> None:
        try:
            answer = self._chat.ask(question, afresh=self._is_afresh)
        except ValueError as refusal:
            self._refuse(refusal)
            return
        before = self._n_tokens
        answer.will_pause_after = lambda n_tokens: self._viewer.wants_pause_after(before + n_tokens)
        for _ in answer:
            self._n_tokens += 1
            # Slow motion stretches the playback, never the work: full speed, then a hold between tokens.
            if not answer.stop and self._viewer.wants_pause_after(self._n_tokens):
                answer.pause()
                with self._tracer.holding():
                    if self._obey_until_allowed(may_stop=True):
                        answer.end("stopped")

    def _obey_until_allowed(self, *, may_stop: bool = False) -> bool:
        """Whether the answer should stop instead."""
        while wishes := self._viewer.next_wishes(self._n_tokens):
            self._obey(wishes)
            if may_stop and wishes.get("stop"):
                return True
        return False

    def _obey(self, wishes: dict[str, Any]) -> None:
        if "switch" in wishes:
            try:
                self._chat.ctx.switch(Switches(**wishes["switch"]))
            except (ValueError, OutOfDeviceMemoryError) as refusal:
                self._refuse(refusal)
        if "ask" in wishes:
            self._question, self._is_afresh = wishes["ask"], wishes["afresh"]

    def _refuse(self, refusal: Exception) -> None:
        self._tracer.emit(Refused(self._tracer.now(), str(refusal)))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    setting = json.load(sys.stdin)
    viewer = Viewer(
        socket.socket(fileno=setting["socket"]), setting["terminal"] and Terminal(*setting["terminal"])
    )
    options = RunOptions(**setting["options"] | {"switches": Switches(**setting["options"]["switches"])})
    try:
        viewer.show_progress("Importing torch and Triton", None)
        from streamscope.cli.prepare import prepared

        with prepared(options, viewer.show_progress, viewer.send) as chat:
            Conversation(chat, viewer, options.prompt).run()
    except Exception as error:
        viewer.send([describe(error)])
    except SystemExit:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.killpg(0, signal.SIGTERM)  # at once, and with any compiler that it has started


if __name__ == "__main__":
    main()
