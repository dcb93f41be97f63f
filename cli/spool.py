"""A copy of a live run, from which the screen can save it."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from streamscope.common.saving import reason, saved_whole, write_all
from streamscope.tracing.file import HEADER, RecordingLines, last_line
from streamscope.tracing.records import Record

_CHUNK = 1 << 20


class Spool(ExitStack):
    """Keeps a live run in a nameless file, so that it can be saved after the screen has forgotten its start.

    Trouble with that file ends only the copy, never the run.
    """

    def __init__(self) -> None:
        super().__init__()
        self.problem: str | None = None  # why it stops short of the run
        self._lines, self._n_bytes = RecordingLines(), 0  # of whole lines
        try:
            self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        except OSError as error:
            self.problem = f"no temporary file can be made, so the disk may be full: {reason(error)}"

    def add(self, batch: list[Record]) -> None:
        if self.problem:
            return
        try:
            self._file.seek(self._n_bytes)
            write_all(self._file, lines := self._lines.encode(batch))
            self._n_bytes += len(lines)
        except ValueError as error:
            self.problem = str(error)
        except OSError as error:
            self.problem = f"in {tempfile.gettempdir()}, {reason(error)}"

    def save(self, path: Path, cut_because: str | None = None) -> str | None:
        """Returns what is wrong with the file, if anything."""
        if not self._n_bytes:
            raise OSError(f"cannot write {path}: {self.problem}")
        cut_because = self.problem or cut_because
        with saved_whole(path) as file:
            file.write(HEADER)
            self._file.seek(0)
            for start in range(0, self._n_bytes, _CHUNK):
                file.write(self._file.read(min(_CHUNK, self._n_bytes - start)))
            file.write(last_line(cut_because))
        return cut_because and f"it is cut short: {cut_because}"
