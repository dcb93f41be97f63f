"""Reads and imports a learner's file, and words what their Python raises."""

import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from streamscope.common.host_limits import NEEDS_LINUX
from streamscope.common.limits import LARGEST_ANSWER
from streamscope.common.paths import short_path
from streamscope.common.units import size
from streamscope.tutorials.catalog import LESSONS, Lesson
from streamscope.tutorials.checker.verdict import WrongAnswerError

_HINTS = {
    **dict.fromkeys(
        ["not compiled with CUDA", "no NVIDIA driver"],
        "There is no GPU. Put a test of your own under `if __name__ == '__main__':`.",
    ),
    "'function' object is not subscriptable": "If that is your kernel, put @triton.jit above its `def`.",
    "No module named 'triton'": NEEDS_LINUX,
    "is not in deque": "A scheduler's `start` takes the request out of `waiting` itself.",
    "outside of the scope of a kernel": "A launch needs its grid in square brackets: kernel[grid](...).",
}


def read_source(file: str) -> bytes:
    name = short_path(file)
    try:
        with Path(file).open("rb") as opened:
            source = opened.read(LARGEST_ANSWER + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if len(source) > LARGEST_ANSWER:
        raise ValueError(f"{name} is over {size(LARGEST_ANSWER)}, so it is no answer: name a Python file")
    if b"\0" in source:
        raise ValueError(f"{name} is not Python source. If it is in UTF-16, save it as UTF-8.")
    if Path(file).suffix == ".ipynb":
        raise ValueError(f"{name} is a notebook. Save the answer's cell as a file, with %%writefile.")
    return source


def lessons_named_in(file: str) -> list[Lesson]:
    """From its text alone, so that a file which does not run has one too."""
    try:
        source = read_source(file) if Path(file).is_file() else b""  # a pipe can be read only once
    except (ValueError, OSError):
        return []
    names = re.findall(rb"(?:^|\r|^\xef\xbb\xbf)(?:def|class)\s+(\w+)", source, re.MULTILINE)
    return [lesson for lesson in LESSONS if lesson.function.encode() in names]


def import_file(file: str) -> ModuleType:
    source, path = read_source(file), Path(file).absolute()
    module = ModuleType(f"<{path}>")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.checkcache(str(path))  # Triton reads a kernel's source from there
    sys.path.append(str(path.parent))  # for helpers that lie beside it
    try:
        with blaming(path):
            exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    return module


def line_of(error: BaseException, path: Path) -> str:
    """The innermost line of that file in the traceback, or "" if it has none."""
    frames = traceback.extract_tb(error.__traceback__)
    return next((f"{path.name}:{f.lineno}" for f in reversed(frames) if f.filename == str(path)), "")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Whatever a learner's Python raises is bad input, and is told with its line."""
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the model's text, or the report
            yield
    except WrongAnswerError:
        raise
    except SyntaxError as error:
        place = ":".join(map(str, filter(None, [Path(error.filename or path).name, error.lineno])))
        raise ValueError(f"{place}: {type(error).__name__}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        cause += "".join(f"\n{hint}" for sign, hint in _HINTS.items() if sign in cause)
        raise ValueError(f"{line_of(error, path) or path.name}: {cause}") from error
