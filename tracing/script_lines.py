"""Finds the line of a learner's script that led to a call, and the names that the line assigns."""

import ast
import json
import linecache
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from streamscope.common.paths import short_path

_OURS = Path(__file__).resolve().parent.parent
_FOLDER_NAMES = "cli common compiler emulator kernels llama runtime serving tracing tutorials/checker"
_OUR_FOLDERS = [_OURS / name for name in _FOLDER_NAMES.split()]
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = Path(ast.__file__).resolve().parent
_STARTED_IN, _HOME = Path.cwd(), Path(os.path.expanduser("~"))  # noqa: PTH111 (there may be no home)
_DOWNLOADED = ("/transformers_modules/", "/diffusers_modules/", "/torch/hub/")  # a model's own code
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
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
    "/threading.py",
    "concurrent/futures/thread.py",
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
        for each in reversed(_nodes(self.code.co_filename, (ast.Assign, ast.AnnAssign))):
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
    """A script's own code is all that is not from a library: see `_classify`."""

    package = ""  # that `run -m` runs. It is the user's own even if it is installed

    def __init__(self, script: Path, on_new_file: Callable[[str, list[str]], None]) -> None:
        self._script, self._on_new_file = script.resolve(), on_new_file
        self._files: dict[str, tuple[int, str]] = {}  # whose each is, and what we call it
        self._shown: dict[Path, str] = {}  # the script's own files
        if script.is_file():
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
        """A library is part of Python, or was installed or downloaded from outside the current project."""
        path = Path(filename).resolve()
        text, installed_in = path.as_posix(), self._installed_in(path)
        name = path.relative_to(installed_in).as_posix() if installed_in else _name_in_package(path)
        top = name.partition("/")[0].removesuffix(".py")
        if path == self._script:
            rank = _OWN
        elif filename.startswith("<") or text.endswith(_PASSAGES) or is_ours(filename):
            rank, name = _HIDDEN, ""
        elif top in ("torch", "triton"):
            rank = _TORCH
        elif installed_in:
            rank = _OWN if top == self.package or top in _built_here(installed_in) else _LIBRARY
        else:
            is_foreign = path.is_relative_to(_STANDARD_LIBRARY) or any(each in text for each in _DOWNLOADED)
            rank = _OWN if path.suffix == ".py" and path.is_file() and not is_foreign else _LIBRARY
        self._files[filename] = rank, self._shown_as(path, name) if rank == _OWN else name
        return self._files[filename]

    def _installed_in(self, path: Path) -> Path | None:
        for folder in path.parents:
            if folder == self._script.parent:
                break
            if folder.name in _INSTALLED or _is_pip_target(folder):
                return folder
        return None

    def _shown_as(self, path: Path, name_in_package: str) -> str:
        """A name that the user can open if it is nearby, and that never says where the home folder is."""
        if path not in self._shown:
            folder, name = self._script.parent, short_path(path, _STARTED_IN)
            if path.is_relative_to(folder) and folder not in _HOME.parents and not self._installed_in(path):
                name = path.relative_to(folder).as_posix()
            elif name.startswith(("~/", ".../")):
                name = name_in_package
            while name in self._shown.values():
                name = f".../{name}"
            self._shown[path] = name
            self._on_new_file(name, [line.rstrip("\n") for line in linecache.getlines(str(path))])
        return self._shown[path]


def _name_in_package(path: Path) -> str:
    outside = next((each for each in path.parents if not (each / "__init__.py").is_file()), path.parent)
    return path.relative_to(outside).as_posix()


@cache
def _is_pip_target(folder: Path) -> bool:
    return folder in [Path(each).resolve() for each in sys.path] and any(folder.glob("*.dist-info/RECORD"))


@cache
def _built_here(site_packages: Path) -> set[str]:
    """The packages that came from the current project, as by `pip install .`. pip notes that (PEP 610)."""
    found = set[str]()
    for each in distributions(path=[str(site_packages)]):
        url = urlsplit(json.loads(each.read_text("direct_url.json") or "{}").get("url", ""))
        source = Path(url2pathname(url.path)).resolve()
        if url.scheme == "file" and (_STARTED_IN.is_relative_to(source) or _STARTED_IN in source.parents[:2]):
            found.update(file.parts[0].removesuffix(".py") for file in each.files or [])
    return found


@cache
def _nodes(path: str, kinds: tuple[type, ...]) -> list[Any]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # it was edited while it ran
        return []
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


@cache
def loops_around(code: CodeType, line: int) -> list[ast.AST]:
    """In that function, from the outermost."""
    loops = [] if is_ours(code.co_filename) else _nodes(code.co_filename, _LOOPS)
    return [each for each in loops if code.co_firstlineno <= each.lineno <= line <= each.end_lineno]
