"""Saves a file whole or not at all, and says why not."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_FULL = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "File size limit exceeded"]


def full_disk(error: object) -> str | None:
    """Our words for it, if this error or a program's output says that there is no room."""
    return next((f"the disk is full ({words})" for words in _FULL if words in str(error)), None)


def reason(error: OSError) -> str:
    return full_disk(error) or error.strerror or str(error)


def write_all(file: BinaryIO, content: bytes) -> None:
    """For a file with no buffer, whose `write` may take only a part."""
    while content:
        content = content[file.write(content) :]


@contextmanager
def saved_whole(path: Path) -> Iterator[BinaryIO]:
    """Writes beside the file, then renames. A bad place is a ValueError, and a failed write an OSError."""
    target = Path(os.path.realpath(path))  # a link stays a link
    is_special = os.path.exists(target) and not target.is_file()  # noqa: PTH110 (a pipe cannot be replaced)
    part = target if is_special else target.with_name(f".streamscope-{secrets.token_hex(4)}.part")
    is_open = False
    try:
        if target.is_file():
            target.open("ab").close()  # renaming would ignore that it is read-only
        with part.open("wb" if is_special else "xb") as file:
            is_open = True
            yield file
            if not is_special:  # some disks only now say that they are full
                file.flush()
                os.fsync(file.fileno())
        if not is_special:
            if target.exists():
                shutil.copymode(target, part)
            part.replace(target)
    except OSError as error:
        kind = OSError if is_open or full_disk(error) else ValueError
        raise kind(f"cannot write {path}: {reason(error)}") from error
    finally:
        if is_open and not is_special:
            part.unlink(missing_ok=True)
