"""Opens any file that we can show: one of our recordings, or another tool's profile."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from streamscope.analysis.find_steps import find_steps
from streamscope.profiles.events import ProfileError
from streamscope.profiles.reading import holds_a_profile, read_profile
from streamscope.tracing.file import RecordingError, format_version, opened, read_lines
from streamscope.tracing.recording import Recording


def read_recording(path: Path) -> Recording:
    recording = Recording()
    for _ in read_gradually(path, recording):
        pass
    return recording


def read_gradually(path: Path, recording: Recording) -> Iterator[float]:
    """Yields the share that is done."""
    with opened(path) as file:
        if (version := format_version(file)) is None:
            yield from _read_profile(path, file, recording)
        else:
            yield from read_lines(path, file, version, recording)
    recording.complete()
    find_steps(recording)


def _read_profile(path: Path, file: BinaryIO, recording: Recording) -> Iterator[float]:
    try:
        for each in read_profile(path, file):
            if isinstance(each, float):
                yield each
            else:
                recording.add(each)
    except ProfileError as error:
        raise RecordingError(f"{path} {error}") from None


def is_profile(path: Path) -> bool:
    if not path.is_file():
        return False
    with opened(path) as file:
        return holds_a_profile(file)
