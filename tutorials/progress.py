"""Which exercises this user has solved: one empty file for each."""

import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path


def _mark_of(name: str) -> Path:
    return user_state_path("streamscope") / "solved" / name


def is_solved(name: str) -> bool:
    return os.path.lexists(_mark_of(name))


def mark_solved(name: str) -> None:
    with suppress(OSError):  # a home that cannot be written costs a tick, and not a pass
        mark = _mark_of(name)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
