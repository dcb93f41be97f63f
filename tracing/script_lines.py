"""Finds the line of a learner's script that led to a call, and the names that the line assigns."""

import ast
import linecache
import sys
from collections.abc import Callable
from functools import cache
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import NamedTuple

_OURS = Path(__file__).resolve().parent.parent
_FOLDER_NAMES = "cli common compiler emulator kernels llama runtime tracing tutorials/checker"
_OUR_FOLDERS = [_OURS / name for name in _FOLDER_NAMES.split()]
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


class Spot(NamedTuple):
    """A call in the script. Its line is looked up only if a message needs it."""

    file: str
    code: CodeType
    instruction: int
    moves_module: bool  # as `model.cuda()` does

    @property
    def start(self) -> tuple[int, int]:
        line, _, column, _ = next(islice(self.code.co_positions(), self.instruction // 2, None))
        return line or 0, column or 0

    @property
    def line(self) -> str:
        return f"{self.file}:{self.start[0]}"

    def assigned_names(self) -> list[str]:
        """Several for `a, b = f()`. A name that is given a list ends in [], for its items."""
        for each in reversed(_assignments(self.code.co_filename)):
            if self._is_in(each):
                return self._names(
                    each.targets[0] if isinstance(each, ast.Assign) else each.target, each.value
                )
        return []

    def _names(self, target: ast.expr, value: ast.expr | None) -> list[str]:
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.unparse(target) + ("[]" if isinstance(value, ast.List | ast.ListComp) else "")]
        if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
            pairs = zip(target.elts, value.elts, strict=True)
            return next((self._names(name, part) for name, part in pairs if self._is_in(part)), [])
        return list(map(ast.unparse, target.elts))

    def _is_in(self, node: ast.expr | ast.stmt) -> bool:
        return (node.lineno, node.col_offset) <= self.start < (node.end_lineno or 0, node.end_col_offset or 0)


class ScriptLines:
    """A script's own code is the script, and the modules in its folder."""

    def __init__(self, script: Path, on_new_file: Callable[[str, list[str]], None]) -> None:
        self._script, self._on_new_file = script.resolve(), on_new_file
        self._files: dict[str, tuple[int, str]] = {}  # whose each is, and what we call it
        self._shown: set[str] = set()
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

    def spot(self) -> Spot | None:
        """The very call that the script's own code is in."""
        frame: FrameType | None = sys._getframe(1)
        moves_module = False
        while frame:
            rank, name = self._files.get(frame.f_code.co_filename) or self._classify(frame.f_code.co_filename)
            if rank == _OWN:
                return Spot(name, frame.f_code, frame.f_lasti, moves_module)
            moves_module |= rank == _TORCH and frame.f_code.co_qualname == "Module._apply"
            frame = frame.f_back
        return None

    def _classify(self, filename: str) -> tuple[int, str]:
        path, folder = Path(filename).resolve(), self._script.parent
        is_beside = path.is_relative_to(folder) and not _INSTALLED & {*path.relative_to(folder).parts}
        if path != self._script and (
            filename.startswith("<") or filename.endswith(_PASSAGES) or is_ours(filename)
        ):
            found = _HIDDEN, ""
        elif path == self._script or (is_beside and not path.is_relative_to(Path(ast.__file__).parent)):
            found = _OWN, str(path.relative_to(folder))
            if found[1] not in self._shown:
                self._shown.add(found[1])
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
