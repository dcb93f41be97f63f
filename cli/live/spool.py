"""Keeps a live run in a nameless file, so that it can be saved after the screen has forgotten its start."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from streamscope.common.saving import reason, saved_whole, write_all
from streamscope.common.units import size
from streamscope.tracing.file import HEADER, LARGEST_FILE

_CHUNK = 1 << 20


class Spool(ExitStack):
    """Trouble with its file ends only the copy, never the run."""

    def __init__(self) -> None:
        super().__init__()
        self.problem: str | None = None  # why it stops short of the run
        self._n_bytes = 0  # of whole lines
        try:
            self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        except OSError as error:
            self.problem = f"no temporary file can be made, so the disk may be full: {reason(error)}"

    def write(self, lines: bytes) -> None:
        if not self.problem and len(HEADER) + self._n_bytes + len(lines) > LARGEST_FILE:
            self.problem = f"the recording ends at its limit of {size(LARGEST_FILE)}"
        if self.problem:
            return
        try:
            write_all(self._file, lines)
            self._n_bytes += len(lines)
        except OSError as error:
            self.problem = f"the recording ends early: in {tempfile.gettempdir()}, {reason(error)}"

    def save(self, path: Path) -> None:
        if not self._n_bytes:
            raise OSError(f"cannot write {path}: {self.problem}")
        with saved_whole(path) as file:
            file.write(HEADER)
            for start in range(0, self._n_bytes, _CHUNK):
                file.write(os.pread(self._file.fileno(), min(_CHUNK, self._n_bytes - start), start))
