"""The engine, seen from the screen's process. In one process, drawing would show as device idle time."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from typing import Self

from streamscope.cli.failures import FAILURE
from streamscope.cli.options import RunOptions
from streamscope.tracing import wire
from streamscope.tracing.records import Failed, Record, Stopped

_LONGEST_RECORD = 1 << 28


class EngineProcess:
    def __init__(self, options: RunOptions) -> None:
        self._socket, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        with theirs, tempfile.TemporaryFile() as options_file:
            options_file.write(json.dumps(vars(options)).encode())
            options_file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "streamscope.cli.engine", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=options_file,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # a group of its own, which ends together with any compiler in it
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._socket.close()
        self._log.close()

    def allow(self, n_tokens: int | None) -> None:
        """Let the engine run until it has made this many tokens in all. None lifts the limit."""
        with contextlib.suppress(OSError):  # if it has gone, `records` says why
            self._socket.send(f"{json.dumps(n_tokens)}\n".encode())

    async def records(self) -> AsyncIterator[Record]:
        reader, writer = await asyncio.open_connection(sock=self._socket, limit=_LONGEST_RECORD)
        has_ended = False
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                record = wire.decode(line)
                has_ended |= isinstance(record, Stopped | Failed)
                yield record
        if not has_ended:
            yield Failed(self._cause_of_death(await asyncio.to_thread(self._process.wait)), FAILURE)

    def _cause_of_death(self, code: int) -> str:
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip()[-2000:]
        how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        hint = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
        return f"the engine {how}.{hint}\n{last_words}".strip()
