"""A recording on disk: a header line, and then the records as they came. See docs/recordings.md.

A file without that header is handed to `profiles/`.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Self

from msgspec import DecodeError

from streamscope.common.saving import full_disk, saved_whole, write_all
from streamscope.common.units import size
from streamscope.tracing import version_1, wire
from streamscope.tracing.profiles.events import ProfileError
from streamscope.tracing.profiles.reading import looks_like_a_profile, read_profile
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Failed, Record, RunInfo

VERSION = 2
LARGEST_FILE = 512 << 20
HEADER = json.dumps({"format": "streamscope", "version": VERSION}).encode() + b"\n"
_LONGEST_HEADER = 256


class RecordingError(ValueError):
    """A file cannot be read or written as a recording."""


def read_recording(path: Path) -> Recording:
    recording = Recording()
    for _ in read_gradually(path, recording):
        pass
    return recording


def read_gradually(path: Path, recording: Recording) -> Iterator[float]:
    """Yields the share that is done."""
    with _opened(path) as file:
        if (version := _version(file)) is None:
            yield from _read_profile(path, file, recording)
        else:
            yield from _read_lines(path, file, version, recording)
    recording.complete()


def _read_profile(path: Path, file: BinaryIO, recording: Recording) -> Iterator[float]:
    try:
        for each in read_profile(path, file):
            if isinstance(each, float):
                yield each
            else:
                recording.add(each)
    except ProfileError as error:
        raise RecordingError(f"{path} {error}") from None


def _read_lines(path: Path, file: BinaryIO, version: int, recording: Recording) -> Iterator[float]:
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
    n_read = 0
    for number, line in enumerate(file, 2):
        try:
            if not line.isspace():
                record = wire.decode(line)
                recording.add(version_1.upgraded(record) if version == 1 else record)
        except (ValueError, DecodeError, OverflowError, RecursionError) as error:
            if line.endswith(b"\n"):
                raise RecordingError(
                    f"{path} is damaged at line {number}: {error!s:.120}. "
                    f"To open what comes before: head -n {number - 1} FILE > PART"
                ) from None
        n_read += len(line)
        yield n_read / n_bytes


def is_recording(path: Path) -> bool:
    if not path.is_file():
        return False
    with _opened(path) as file:
        return _version(file) is not None


def is_profile(path: Path) -> bool:
    if not path.is_file():
        return False
    with _opened(path) as file:
        return looks_like_a_profile(file.read(1 << 16))


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise RecordingError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_recording(path))):
        raise RecordingError(
            f"{path} exists and is not a recording, so it is left alone. Choose another name."
        )
    try:
        is_new = not path.exists()
        path.open("ab").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        if not full_disk(error):  # that ends the recording, and not the run
            raise RecordingError(f"cannot write {path}: {error.strerror}") from None


class RecordingWriter:
    """Writes as the run goes. An older recording at `path` is replaced only once there is a new one."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self.path = path
        self.problem: str | None = None  # why the file stops short of the run
        self._file: BinaryIO | None = None
        self._before_the_run = b""
        self._n_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def add(self, records: list[Record]) -> None:
        self.write(wire.encode(records))

    def write(self, lines: bytes) -> None:
        """Whole lines, as `wire.encode` gives them. Trouble here ends the recording, and not the run."""
        if self.problem:
            return
        try:
            if self._file is None:
                self._before_the_run += lines
                if not wire.includes(lines, RunInfo):
                    return
                with saved_whole(self.path) as file:
                    self._n_bytes = file.write(HEADER + self._before_the_run)
                self._file, lines = self.path.open("ab", buffering=0), b""
            if self._n_bytes + len(lines) > LARGEST_FILE - 1024:
                self.problem = f"the recording ends at its limit of {size(LARGEST_FILE)}"
                lines = wire.encode([Failed(self.problem, 0)])
            self._n_bytes += len(lines)
            write_all(self._file, lines)
        except (OSError, ValueError) as error:
            outcome = "the recording ends early" if self._file else "nothing was recorded"
            self.problem = f"{outcome}: {full_disk(error) or error}"


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists() and not path.is_file():
            raise RecordingError(f"{path} is not a file")
        with path.open("rb", buffering=1 << 20) as file:
            yield file
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None


def _version(file: BinaryIO) -> int | None:
    try:
        header = json.loads(file.readline(_LONGEST_HEADER))
    except ValueError:
        return None
    if not isinstance(header, dict) or header.get("format") != "streamscope":
        return None
    version = header.get("version")
    return version if type(version) is int and version > 0 else None
