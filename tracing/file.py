"""A recording on disk: a header line, and then the records as they came. See docs/recordings.md."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, Self

from msgspec import DecodeError

from streamscope.common.saving import full_disk, reason, write_all
from streamscope.common.units import size
from streamscope.tracing import records, version_1, wire
from streamscope.tracing.privacy import ClientFilter, SourceFilter, with_short_paths
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import CutShort, Ended, Record

VERSION = 3
LARGEST_FILE = 512 << 20
HEADER = json.dumps({"format": "streamscope", "version": VERSION}).encode() + b"\n"
_LONGEST_HEADER = 256


class RecordingError(ValueError):
    """A file cannot be read or written as a recording."""


def read_lines(path: Path, file: BinaryIO, version: int, recording: Recording) -> Iterator[float]:
    """A last line cut short is left out; any other damage is refused."""
    if version > VERSION:
        raise RecordingError(
            f"{path} is in format version {version}, and this streamscope reads up to {VERSION}. Upgrade it."
        )
    if (n_bytes := path.stat().st_size) > LARGEST_FILE:
        raise RecordingError(
            f"{path} is {size(n_bytes)}, and a recording is at most {size(LARGEST_FILE)}. "
            f"To open its first part: head -c {LARGEST_FILE} FILE > PART"
        )
    n_read, last = 0, None
    for number, line in enumerate(file, 2):
        try:
            if not line.isspace():
                last = None
                record = wire.decode(line)
                record = with_short_paths(record) if version < 3 else record
                recording.add(version_1.upgraded(record) if version == 1 else record)
                last = record
        except (ValueError, DecodeError, OverflowError, RecursionError) as error:
            if line.endswith(b"\n"):
                raise RecordingError(
                    f"{path} is damaged at line {number}: {error!s:.120}. "
                    f"To open what comes before: head -n {number - 1} FILE > PART"
                ) from None
        n_read += len(line)
        yield n_read / n_bytes
    # The older versions have no `Ended`.
    is_whole = last == Ended() if version >= 3 else last and (recording.has_stopped or recording.fault)
    if not is_whole:
        recording.add(CutShort("the file ends before the run did"))


def is_recording(path: Path) -> bool:
    if not path.is_file():
        return False
    with opened(path) as file:
        return format_version(file) is not None


class RecordingLines:
    """Records as the lines that a file may hold."""

    def __init__(self) -> None:
        self._only_used, self._without_clients = SourceFilter({}), ClientFilter()
        self._n_bytes = 0

    def encode(self, batch: Iterable[Record]) -> bytes:
        """Raises ValueError at the limit of a file's size. There is then still room to say so."""
        kept = self._only_used(map(self._without_clients, batch))
        lines = wire.encode(with_short_paths(each) for each in kept if each != Ended())
        self._n_bytes += len(lines)
        if self._n_bytes > LARGEST_FILE - 1024:
            raise ValueError(f"a recording ends at its limit of {size(LARGEST_FILE)}")
        return lines


def last_line(cut_because: str | None) -> bytes:
    return wire.encode([with_short_paths(CutShort(cut_because)) if cut_because else Ended()])


class RecordingWriter:
    """Writes as the run goes, so that a crash leaves something that opens.

    An older recording at `path` stays until the new one is whole. Until then, the new one is beside it.
    Trouble here ends the recording, and not the run. After `close`, `problem` says what became of it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._target = Path(os.path.realpath(path))  # a link stays a link, and the program may change folder
        self._check_writable()
        self.cut_because: str | None = None
        self.problem: str | None = None
        self.has_work = self._has_fault = False
        self._lines, self._unwritten = RecordingLines(), HEADER
        self._file: BinaryIO | None = None
        self._place = self._target  # of the file that is being written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if error and not self._has_fault:
            self.cut("the run failed" if isinstance(error, Exception) else "the run was interrupted")
        self.close()

    def add(self, batch: list[Record]) -> None:
        if self.cut_because:
            return
        has_begun, cause = self._file is not None, None
        for record in batch:
            match record:
                case records.RunInfo():
                    has_begun = True
                case records.Enqueued() | records.Pass():
                    self.has_work = True
                case records.Fault():  # which is what such a run was recorded for
                    self._has_fault = True
                case records.Failed() if not self._has_fault:
                    cause = cause or "the run failed"
                case CutShort():
                    cause = record.cause
        try:
            self._unwritten += self._lines.encode(each for each in batch if type(each) is not CutShort)
            if has_begun:
                self._write()
        except ValueError as error:
            cause = str(error)
        except OSError as error:
            self.cut_because = reason(error)  # the last line may be half written, so nothing can follow it
        if cause:
            self.cut(cause)

    def cut(self, cause: str) -> None:
        """Ends the recording short of the run's end."""
        if not self.cut_because:
            self.cut_because = cause
            if self._file:
                with suppress(OSError):
                    write_all(self._file, last_line(cause))

    def close(self) -> None:
        if not self._file or (self._place != self._target and not self.has_work):
            self.cut("the run did not use the device" if self._file else "the run did not start")
        try:
            if self._file:
                with self._file:
                    self._put_in_place(self._file)
        except (OSError, RecordingError) as error:
            self.cut_because = reason(error) if isinstance(error, OSError) else str(error)
        if self.cut_because:
            self.problem = self._what_is_left()

    def _write(self) -> None:
        is_first = self._file is None
        self._file = self._file or self._open_beside()
        lines, self._unwritten = self._unwritten, b""
        write_all(self._file, lines)
        if is_first and not (self._target.exists() and self._target.stat().st_size):  # nothing to lose
            self._file.close()  # Windows cannot rename an open file
            self._place = self._place.replace(self._target)
            self._file = self._place.open("ab", buffering=0)

    def _open_beside(self) -> BinaryIO:
        """As run.partial.jsonl. What an earlier crash has left is not replaced."""
        for n in count(1):
            mark = "partial" if n == 1 else f"partial-{n}"
            self._place = self._target.with_name(f"{self._target.stem:.60}.{mark}{self._target.suffix}")
            with suppress(FileExistsError):
                file = self._place.open("xb", buffering=0)
                break
        with suppress(OSError):
            shutil.copymode(self._target, self._place)
        return file

    def _put_in_place(self, file: BinaryIO) -> None:
        if self.cut_because:
            return
        write_all(file, last_line(None))
        os.fsync(file.fileno())
        file.close()
        if not self._place.exists():
            raise RecordingError("its file was removed during the run")
        if self._place != self._target:
            self._check_writable()  # the program may have put something else there
            self._place = self._place.replace(self._target)

    def _what_is_left(self) -> str:
        is_beside = self._place != self._target
        if is_beside and not self.has_work and self._file:
            self._place.unlink(missing_ok=True)
        kept = " The older file is kept." if (is_beside or not self._file) and self._target.exists() else ""
        if not (self._file and self._place.exists()):
            return f"nothing was recorded: {self.cut_because}.{kept}"
        where = f" What was recorded is in {self._place}." if is_beside else ""
        return f"the recording is cut short: {self.cut_because}.{kept}{where}"

    def _check_writable(self) -> None:
        path, target = self.path, self._target
        if not target.parent.is_dir():
            raise RecordingError(f"cannot write {path}: there is no folder {path.parent}")
        try:
            if target.exists():
                if not (target.is_file() and (target.stat().st_size == 0 or is_recording(target))):
                    raise RecordingError(
                        f"{path} exists and is not a recording, so it is left alone. Choose another name."
                    )
                target.open("ab").close()  # renaming would ignore that it is read-only
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            if not full_disk(error):  # that ends the recording, and not the run
                raise RecordingError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists() and not path.is_file():
            raise RecordingError(f"{path} is not a file")
        with path.open("rb", buffering=1 << 20) as file:
            yield file
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None


def format_version(file: BinaryIO) -> int | None:
    """None if the file is no recording."""
    try:
        header = json.loads(file.readline(_LONGEST_HEADER))
    except ValueError:
        return None
    if not isinstance(header, dict) or header.get("format") != "streamscope":
        return None
    version = header.get("version")
    return version if type(version) is int and version > 0 else None
