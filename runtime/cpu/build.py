"""Builds C into shared libraries with the system's compiler, and keeps them in the user's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from streamscope.common.host_limits import IS_LINUX, NEEDS_LINUX
from streamscope.common.saving import full_disk, reason
from streamscope.runtime.errors import DeviceUnavailableError

COMPILER_FOLDER = Path(__file__).parents[2] / "compiler"  # it has the headers that the C includes
_ABANDONED_AFTER_S = 24 * 3600

_FLAGS = [
    *("-std=gnu11", "-O3", "-shared", "-fPIC", "-pthread"),
    *("-fwrapv", "-fno-strict-aliasing"),  # Triton's integers wrap, and its pointers can be cast
    *("-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast"),  # no -ffast-math: -inf must work
]
_GCC_FLAGS = ["-fno-tree-loop-distribute-patterns"]  # a loop made a memcpy stalls the vector loads after it
_NATIVE_FLAGS = {"x86_64": ["-march=native", "-mprefer-vector-width=512"], "aarch64": ["-mcpu=native"]}


def cache_folder() -> Path:
    return Path(os.environ.get("STREAMSCOPE_CACHE") or user_cache_path("streamscope")).absolute()


class Builder:
    """Uses the compiler named by $CC, or `cc`, and adds $STREAMSCOPE_CFLAGS to its flags."""

    def __init__(self) -> None:
        if not IS_LINUX:
            raise DeviceUnavailableError(NEEDS_LINUX)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        if not shutil.which(compiler[0]):
            raise DeviceUnavailableError(
                f"the cpu device needs a C compiler, and {compiler[0]!r} was not found. Install one "
                "(Debian, Ubuntu: apt install gcc; Fedora: dnf install gcc), or name yours in CC."
            )
        extra_flags = shlex.split(os.environ.get("STREAMSCOPE_CFLAGS", ""))
        self._command = [*compiler, *_FLAGS, *_NATIVE_FLAGS.get(platform.machine(), []), *extra_flags]
        # The predefined macros name the compiler's version and every CPU feature that it may use.
        self._toolchain = sorted(self._run("-dM", "-E", "-x", "c", os.devnull).splitlines())
        if "#define __clang__ 1" not in self._toolchain:
            self._command += _GCC_FLAGS

    def library(self, name: str, identity: object, source: Callable[[], str]) -> ctypes.CDLL:
        """Load a library, building it first unless cached. `identity` must determine `source()`."""
        digest = hashlib.sha256(repr((identity, self._command, self._toolchain)).encode()).hexdigest()
        path = cache_folder() / f"{name}-{digest[:24]}.so"
        try:
            if not _is_whole(path):
                self._build(source(), path)
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceUnavailableError(
                f"cannot keep compiled kernels in {path.parent}: {reason(error)}. "
                "Set STREAMSCOPE_CACHE to a folder that you can write to and run programs from."
            ) from error

    def _build(self, source: str, path: Path) -> None:
        """Build elsewhere and rename, so that neither a kill nor a second process leaves half a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_builds(path.parent)
        with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as folder:
            c_file, library = Path(folder, "source.c"), Path(folder, "library.so")
            c_file.write_text(source, encoding="utf-8")
            self._run(f"-I{COMPILER_FOLDER}", str(c_file), "-o", str(library), "-lm")
            code = library.read_bytes()
            library.write_bytes(code + hashlib.sha256(code).digest())  # the loader ignores this tail
            c_file.replace(path.with_suffix(".c"))  # the screen shows it
            library.replace(path)

    def _run(self, *arguments: str) -> str:
        command = [*self._command, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            if cause := full_disk(result.stderr):
                raise DeviceUnavailableError(
                    f"cannot compile a kernel: {cause}. Make room in {cache_folder()} and in the temporary "
                    "folder, or name others in STREAMSCOPE_CACHE and TMPDIR."
                )
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            cause = errors[0] if errors else result.stderr[-300:]
            raise DeviceUnavailableError(
                f"the C compiler {self._command[0]!r} failed: {cause}\n"
                "It needs the C library's headers (Debian, Ubuntu: apt install build-essential). "
                "To use another compiler, name it in CC."
            )
        return result.stdout


def _is_whole(library: Path) -> bool:
    """A file that a power cut has left short would not fail to load: it would crash the process."""
    content = library.read_bytes() if library.is_file() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _remove_abandoned_builds(cache: Path) -> None:
    for folder in cache.glob("building-*"):
        with suppress(OSError):  # another process has just finished with it
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(folder)
