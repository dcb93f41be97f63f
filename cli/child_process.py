"""Starts the engine or a script in a process of its own, reads its records, saves them, and stops it.

In one process, drawing would show as idle time on the device, and a crash would lose the recording.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from shutil import copyfileobj
from time import monotonic
from typing import Any

from streamscope.cli import pipe
from streamscope.cli.live import protocol
from streamscope.cli.options import RunOptions, ServeOptions
from streamscope.cli.spool import Spool
from streamscope.cli.terminal import Terminal
from streamscope.common.switches import EngineSwitches, Switches
from streamscope.tracing import wire
from streamscope.tracing.failures import FAILURE
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.privacy import with_short_paths
from streamscope.tracing.records import CutShort, Ended, Enqueued, Failed, Held, Record, Status

_CHUNK = 1 << 20
_TIME_TO_EXIT_S = 1.0


class ChildProcess(ExitStack):
    """All that arrives also goes to `trace`, and to a spool from which the screen can save it later."""

    def __init__(
        self, trace: RecordingWriter | None, *, has_screen: bool, folder: Path | None = None
    ) -> None:
        super().__init__()
        self.has_ended = False
        self._trace = trace
        self._spool = self.enter_context(Spool()) if has_screen else None
        self._folder = folder  # paths in it are shown relative to it
        self._unread = bytearray()
        self._kinds_seen: set[type] = set()  # of records

    def _start(self, module: str, *arguments: str, **options: Any) -> None:
        """The child's first argument is its end of our pipe."""
        self._pipe, theirs = Pipe()
        self.enter_context(self._pipe)
        with theirs:
            command = [sys.executable, "-P", "-m", module, pipe.to_argument(theirs), *arguments]
            self._process = subprocess.Popen(command, close_fds=False, **options)

    def _send(self, message: bytes) -> None:
        with suppress(OSError):  # if the child has gone, `poll` says why
            self._pipe.send_bytes(message)

    def poll(self, patience_s: float = 0, *, only_if_held: bool = False) -> list[Record]:
        """What has arrived."""
        if self.has_ended:
            return []
        self.has_ended = self._read(patience_s)
        if only_if_held and not self.has_ended and not wire.includes(bytes(self._unread), Held):
            return []
        records = list(map(wire.decode, bytes(self._unread).splitlines()))
        self._unread.clear()
        self._kinds_seen.update(map(type, records))
        if self.has_ended:
            records += self._ending(self._process.wait())
        records = [with_short_paths(each, self._folder) for each in records]
        for copy in filter(None, [self._trace, self._spool]):
            copy.add(records)
        return records

    def _read(self, patience_s: float) -> bool:
        """Whether that was all."""
        has_exited = self._process.poll() is not None
        try:
            while self._pipe.poll(0 if has_exited else patience_s):
                self._unread += self._pipe.recv_bytes()
                patience_s = 0
                if len(self._unread) > 16 * _CHUNK:
                    return False
        except InterruptedError:  # ctrl+c on Windows
            return False
        except (EOFError, OSError):
            return True
        return has_exited

    @abstractmethod
    def _ending(self, code: int) -> list[Record]:
        """What the child could not say for itself, given its exit code."""

    @property
    def problem(self) -> str | None:
        """Why not all of the run is being kept."""
        if self._trace and self._trace.cut_because:
            return f"{self._trace.path.name} is cut short: {self._trace.cut_because}"
        return None


def _killed(who: str, code: int) -> str:
    hint = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
    return f"{who} was killed ({signal.strsignal(-code)}).{hint}"


class EngineProcess(ChildProcess):
    """It runs `live/__main__.py`, and takes the commands of `live/protocol.py`."""

    def __init__(
        self,
        options: RunOptions,
        trace: RecordingWriter | None = None,
        terminal: Terminal | None = None,
        serving: ServeOptions | None = None,
    ) -> None:
        super().__init__(trace, has_screen=bool(terminal or not serving))
        if terminal:
            os.set_inheritable(terminal.fd, True)
        self._start(
            "streamscope.cli.live",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a group of its own, which ends together with any compiler in it
        )
        assert self._process.stdin and self._process.stdout
        self._printed = self.enter_context(self._process.stdout)
        self._is_closing, self._first_traffic = False, serving and serving.traffic
        self._last_words = b""  # the end of what it has printed
        os.set_blocking(self._printed.fileno(), False)
        self.callback(self._say_goodbye)
        with suppress(OSError), self._process.stdin as stdin:  # if the engine has gone, `poll` says why
            stdin.write(protocol.encode(protocol.Startup(options, terminal, serving)))

    def poll(self, patience_s: float = 0, *, only_if_held: bool = False) -> list[Record]:
        records = super().poll(patience_s, only_if_held=only_if_held)
        if self._first_traffic and Status(protocol.LISTENING) in records:  # only now are both cores free
            self.send_traffic(self._first_traffic)
        return records

    def command(self, command: protocol.EngineCommand) -> None:
        self._send(protocol.encode(command))

    def allow(self, n_tokens: int | None) -> None:
        self.command(protocol.Allow(n_tokens))

    def switch(self, switches: Switches | EngineSwitches) -> None:
        if isinstance(switches, Switches):
            self.command(protocol.SetSwitches(switches))
        else:
            self.command(protocol.SetEngineSwitches(switches))

    def ask(self, question: str, *, afresh: bool) -> None:
        self.command(protocol.Ask(question, afresh))

    def stop(self) -> None:
        self.command(protocol.Stop())

    def send_traffic(self, name: str | None) -> None:
        self.command(protocol.SendTraffic(name))

    def close_server(self) -> list[Record]:
        """Gives its last records. A step can take long, and the recording is whole without its end."""
        self._is_closing, deadline, last = True, monotonic() + _TIME_TO_EXIT_S, []
        self.command(protocol.Close())
        while not self.has_ended and monotonic() < deadline:
            last += self.poll(0.02)
        return last

    def _say_goodbye(self) -> None:
        self.command(protocol.Goodbye())
        self._pipe.close()
        try:
            self._process.wait(_TIME_TO_EXIT_S)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _read(self, patience_s: float) -> bool:
        self._read_what_was_printed()  # or a full pipe would hold the engine up
        return super()._read(patience_s)

    def _read_what_was_printed(self) -> None:
        self._last_words = (self._last_words + (self._printed.read(_CHUNK) or b""))[-2000:]

    def _ending(self, code: int) -> list[Record]:
        if Failed in self._kinds_seen or self._is_closing:
            return []
        self._read_what_was_printed()
        cause = _killed("the engine", code) if code < 0 else f"the engine exited with code {code}."
        last_words = self._last_words.decode(errors="replace").strip()
        return [Failed(f"{cause}\n{last_words}".strip(), FAILURE), CutShort("the engine died")]

    @property
    def problem(self) -> str | None:
        of_spool = self._spool and self._spool.problem
        return super().problem or (f"the recording is cut short: {of_spool}" if of_spool else None)

    def save(self, path: Path) -> str | None:
        assert self._spool
        return self._spool.save(path)


class ScriptProcess(ChildProcess):
    """It runs `script_process.py`. Behind a screen, it gets no input, and its output is kept for later."""

    def __init__(
        self,
        script: pipe.Script,
        trace: RecordingWriter | None,
        count_missing_steps: Callable[[], int],
        *,
        has_screen: bool,
    ) -> None:
        super().__init__(trace, has_screen=has_screen, folder=script.path.resolve().parent)
        self._count_missing_steps, self._is_asking = count_missing_steps, False
        self._output = self.enter_context(tempfile.TemporaryFile()) if has_screen else None  # noqa: SIM115
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if script.device == "cpu" else {}
        for_later = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": f"{sys.stdout.encoding}:replace"}
        self._start(
            "streamscope.cli.script_process",
            json.dumps(script._replace(arguments=[])),
            *script.arguments,
            env=os.environ | hidden | (for_later if has_screen else {}),
            stdin=subprocess.DEVNULL if has_screen else None,
            stdout=self._output,
            stderr=self._output,
            start_new_session=has_screen,
        )
        self.callback(self.kill)

    def _read(self, patience_s: float) -> bool:
        if self._is_asking:  # the records before its question have been taken in by now
            self._send(b"%d" % self._count_missing_steps())
        is_all = super()._read(patience_s)
        self._is_asking = pipe.HOW_MANY_MORE in self._unread
        self._unread = self._unread.replace(pipe.HOW_MANY_MORE, b"")
        return is_all

    @property
    def exit_code(self) -> int:
        code = self._process.wait()
        return 128 - code if code < 0 else code

    def interrupt(self) -> None:
        """As ctrl+c does."""
        self._send(pipe.INTERRUPT)

    def kill(self) -> None:
        if self._output and sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):  # macOS says the second if all have ended
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()

    def show_output(self) -> None:
        if self._output:
            self._output.seek(0)
            sys.stdout.flush()
            copyfileobj(self._output, sys.stdout.buffer)

    def _ending(self, code: int) -> list[Record]:
        if code < 0:
            return [Failed(_killed("the script", code), self.exit_code), CutShort("the script was killed")]
        if code and Enqueued not in self._kinds_seen:
            return [CutShort("the script failed before it used the device")]
        return [] if Ended in self._kinds_seen else [CutShort("the script left at once, as with os._exit")]

    @property
    def problem(self) -> str | None:
        return None if self.has_ended else super().problem

    def save(self, path: Path) -> str | None:
        assert self._spool
        return self._spool.save(path, None if Ended in self._kinds_seen else "the script had not ended")
