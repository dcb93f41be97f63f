"""Finds the line of a learner's script that led to a call, and the names that the line assigns."""

import ast
import linecache
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePath
from types import FrameType

_OURS = Path(__file__).resolve().parent.parent
_OUR_FOLDERS = tuple(_OURS / name for name in ("cli", "common", "kernels", "llama", "runtime", "tracing"))
_INSTALLED = {"site-packages", "dist-packages"}
_OWN, _LIBRARY, _TORCH, _HIDDEN = range(4)
# Every call passes through these, so they say nothing about who made it.
_PASSAGES = (
    "torch/autograd/function.py",
    "torch/nn/parameter.py",
    "triton/runtime/jit.py",
    "torch/_tensor.py",
    "torch/overrides.py",
    "torch/utils/_device.py",
    "/contextlib.py",
)


def is_ours(filename: str) -> bool:
    """Or else the file of torch's through which we call its operations."""
    path = Path(filename).resolve()
    return path.match("torch/_ops.py") or any(map(path.is_relative_to, _OUR_FOLDERS))


class ScriptLines:
    """A script's own code is the script, and the modules in its folder."""

    def __init__(self, script: Path, on_new_file: Callable[[str, list[str]], None]) -> None:
        self._script, self._on_new_file = script.resolve(), on_new_file
        self._files: dict[str, tuple[int, str]] = {}  # whose each is, and what we call it
        self._paths: dict[str, str] = {}
        self._classify(str(script))

    def locate(self) -> tuple[str, str]:
        """The innermost line of the script's own code, and inside that of a library, each as file:line."""
        frame: FrameType | None = sys._getframe(1)
        library, library_rank = "", _HIDDEN
        while frame:
            filename = frame.f_code.co_filename
            rank, name = self._files.get(filename) or self._classify(filename)
            if rank == _OWN:
                return f"{name}:{frame.f_lineno}", library
            if rank < library_rank:
                library, library_rank = f"{name}:{frame.f_lineno}", rank
            frame = frame.f_back
        return "", library

    def assigned_at(self, line: str) -> list[str]:
        """As in `a, b = ...`. A name that is given a list ends in [], for its items."""
        name, _, number = line.rpartition(":")
        assignments = _assignments(self._paths[name]) if name in self._paths else []
        for each in reversed(assignments):
            if each.lineno <= int(number) <= (each.end_lineno or 0):
                target = each.targets[0] if isinstance(each, ast.Assign) else each.target
                if isinstance(target, ast.Tuple):
                    return list(map(ast.unparse, target.elts))
                return [ast.unparse(target) + "[]" * isinstance(each.value, ast.List | ast.ListComp)]
        return []

    def _classify(self, filename: str) -> tuple[int, str]:
        path, folder = Path(filename).resolve(), self._script.parent
        is_beside = path.is_relative_to(folder) and not _INSTALLED & {*path.relative_to(folder).parts}
        if path != self._script and (
            filename.startswith("<") or filename.endswith(_PASSAGES) or is_ours(filename)
        ):
            found = _HIDDEN, ""
        elif path == self._script or (is_beside and not path.is_relative_to(Path(ast.__file__).parent)):
            found = _OWN, str(path.relative_to(folder))
            if found[1] not in self._paths:
                self._paths[found[1]] = str(path)
                self._on_new_file(found[1], [line.rstrip("\n") for line in linecache.getlines(str(path))])
        else:
            start = max((i + 1 for i, part in enumerate(path.parts) if part in _INSTALLED), default=-1)
            found = (
                _TORCH if path.parts[start] in ("torch", "triton") else _LIBRARY,
                str(PurePath(*path.parts[start:])),
            )
        self._files[filename] = found
        return found


@cache
def _assignments(path: str) -> list[ast.Assign | ast.AnnAssign]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # it was edited while it ran
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign)]
