"""The engine's process: answers each question, and holds or switches when the viewer wishes it."""

import json
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING, Any

from streamscope.cli.failures import describe
from streamscope.cli.imports import large_imports
from streamscope.cli.live.connection import Viewer
from streamscope.cli.options import RunOptions
from streamscope.cli.terminal import Terminal
from streamscope.common.switches import Switches
from streamscope.runtime.errors import OutOfDeviceMemoryError
from streamscope.tracing.records import Refused

if TYPE_CHECKING:
    from streamscope.llama.chat import Chat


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
                    self._obey(self._viewer.next_wishes(n_tokens=None))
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
    terminal = Terminal(*setting["terminal"]) if setting["terminal"] else None
    viewer = Viewer(socket.socket(fileno=setting["socket"]), terminal)
    switches = Switches(**setting["options"].pop("switches"))
    options = RunOptions(**setting["options"], switches=switches)
    try:
        viewer.show_progress("Importing torch and Triton", None)
        with large_imports():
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
