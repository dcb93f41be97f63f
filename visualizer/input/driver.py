"""Textual's driver for a Unix terminal, made to outlast whatever the terminal sends, and its going away."""

import codecs
import os
import select
import time
from contextlib import suppress
from typing import Any

from textual import events
from textual._xterm_parser import BRACKETED_PASTE_END, XTermParser
from textual.drivers.linux_driver import LinuxDriver

_MOST_CELLS = 2000  # across or down; a larger report of the window's size is noise
_PASTE_PATIENCE_S = 2.0
_CTRL_C = "\x03"


class SturdyDriver(LinuxDriver):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._file = _Output(self._file)  # type: ignore[assignment]

    def run_input_thread(self) -> None:
        """Textual's own ends the app at a byte that is not UTF-8, and spins if the terminal has gone."""
        parser, decode = XTermParser(), codecs.getincrementaldecoder("utf-8")("replace").decode
        last_input = time.monotonic()
        while not self.exit_event.is_set():
            text = ""
            if select.select([self.fileno], [], [], 0.1)[0]:
                if not (data := _read(self.fileno)):
                    self._hang_up()
                    return
                text, last_input = decode(data), time.monotonic()
            if text == _CTRL_C or time.monotonic() - last_input > _PASTE_PATIENCE_S:
                text = BRACKETED_PASTE_END + text  # a paste that lost its end would swallow every later key
            try:
                messages = [*(parser.feed(text) if text else ()), *parser.tick()]
            except (ValueError, ArithmeticError, LookupError):  # an escape sequence with impossible numbers
                parser, messages = XTermParser(), []
            for message in messages:
                if (
                    not isinstance(message, events.Resize)
                    or 0 < min(message.size) <= max(message.size) <= _MOST_CELLS
                ):
                    self.process_message(message)

    def _hang_up(self) -> None:
        for output in (1, 2):  # so that what is printed on the way out does not fail
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        self._loop.call_soon_threadsafe(self._app.exit)


def _read(terminal: int) -> bytes:
    with suppress(OSError):
        return os.read(terminal, 4096)
    return b""


class _Output:
    """An error would end Textual's writing thread, and the app would then wait for that thread for ever."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.fileno, self.isatty = file.fileno, file.isatty

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._file.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._file.flush()
