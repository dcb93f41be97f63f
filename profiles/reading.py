"""Tells a profile's format by its content, and reads it into records."""

import gzip
import shlex
import zlib
from collections.abc import Generator, Iterator
from functools import partial
from os import SEEK_END
from pathlib import Path
from typing import BinaryIO, TypeVar

from streamscope.profiles import nsight, remedies, torch_profiler, trace_json
from streamscope.profiles.convert import to_records
from streamscope.profiles.events import Profile, ProfileError
from streamscope.tracing.records import Record

T = TypeVar("T")

_GZIP, _SQLITE, _NSIGHT_REPORT = b"\x1f\x8b", b"SQLite format 3\0", b"NVIDIA Tegra Profiler Report"
_OUR_OWN = b'{"format": "streamscope"'
_CHUNK = 1 << 20
_SHARE_OF_PARSING = 0.5


def read_profile(path: Path, file: BinaryIO) -> Iterator[Record | float]:
    """The records; and between them, often, the share of the work that is done."""
    profile = yield from _scaled(_parse(path, file), _SHARE_OF_PARSING)
    for each in to_records(profile, path.name):
        yield _SHARE_OF_PARSING + each * (1 - _SHARE_OF_PARSING) if isinstance(each, float) else each


def holds_a_profile(file: BinaryIO) -> bool:
    """True of every file that `read_profile` can open, and of some that it refuses. It parses nothing."""
    file.seek(0)
    is_binary = file.read(len(_NSIGHT_REPORT)).startswith((_GZIP, _SQLITE, _NSIGHT_REPORT))
    file.seek(0)
    return is_binary or trace_json.is_trace(iter(partial(file.read, _CHUNK), b""))


def _parse(path: Path, file: BinaryIO) -> Generator[float, None, Profile]:
    n_bytes = file.seek(0, SEEK_END)
    file.seek(0)
    beginning = file.read(len(_NSIGHT_REPORT))
    file.seek(0)
    if beginning.startswith(_SQLITE):
        return (yield from nsight.read_database(path))
    is_named_so = path.suffix in (".nsys-rep", ".qdrep") and not beginning.lstrip().startswith(
        (b"{", b"[", _GZIP)
    )
    if beginning.startswith(_NSIGHT_REPORT) or is_named_so:
        command = shlex.join(["nsys", "export", "--type", "sqlite", "-o", f"{path.stem}.sqlite", path.name])
        raise ProfileError(
            "is a report that only Nsight Systems can read. Export it in its folder, and open that:"
            f"\n\n    {command}"
        )
    if not beginning.startswith(_GZIP):
        torch_profiler.check_size(n_bytes)
        return (yield from torch_profiler.read_trace(iter(partial(file.read, _CHUNK), b""), n_bytes))
    try:
        with gzip.open(file) as unpacked:
            if unpacked.peek(1).startswith((_SQLITE, _OUR_OWN, _NSIGHT_REPORT)):
                raise ProfileError("can only be read once it is unpacked. Use gunzip.")
            chunks = iter(partial(unpacked.read, _CHUNK), b"")
            return (yield from torch_profiler.read_trace(chunks, _unpacked_size(path)))
    except EOFError:
        raise ProfileError(remedies.CUT_SHORT) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ProfileError(f"is damaged: {error}. Copy it again.") from None


def _unpacked_size(path: Path) -> int:
    """A whole gzip file ends with it. One that is cut short does not, so this only paces the progress bar."""
    with path.open("rb") as file:
        file.seek(-4, SEEK_END)
        return int.from_bytes(file.read(), "little")


def _scaled(progress: Generator[float, None, T], factor: float) -> Generator[float, None, T]:
    try:
        while True:
            yield next(progress) * factor
    except StopIteration as finished:
        result: T = finished.value
        return result
