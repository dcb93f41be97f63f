"""From a launch to a command for the ring: the compiled program, and its arguments packed for C."""

import ctypes
import hashlib
import inspect
import operator
import sys
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

from streamscope.compiler.compile_errors import readable_compile_errors
from streamscope.compiler.frontend import Passed, Specialization, specialize, triton_ir
from streamscope.compiler.listings import without_locations
from streamscope.compiler.lowering import lower
from streamscope.runtime.cpu.build import COMPILER_FOLDER, Builder
from streamscope.runtime.cpu.native import Argument, Command
from streamscope.runtime.device import Bound
from streamscope.runtime.launch import Launch

# Each C file ends with the IR that it was made from.
_IR_BEGINS, _IR_ENDS = "\n/* Triton IR\n\n", "\n*/\n"

# A learner's launch may take this long, and also the time of its arithmetic at a very low speed.
_PATIENCE_S = 10
_SLOWEST_FLOPS_PER_S = 10**8
_LONG_CONTEXT = 4096  # attention's work grows with the position, which the host does not know

_RECENT_KEPT = 256


class Programs:
    """Compiles each specialization of a kernel once."""

    def __init__(self, builder: Builder, *, checked: bool) -> None:
        self._builder = builder
        self._checked = checked
        self._compiled: dict[tuple[Specialization, bool, str], ctypes.CDLL] = {}
        # A model's layers repeat the same few launches, and finding each argument's type again is slow.
        self._recent: dict[Hashable, tuple[ctypes.CDLL, list[tuple[str, str]]]] = {}

    def bind(self, launch: Launch) -> Bound:
        arguments, checked = launch.arguments, self._checked or launch.checked
        likeness = _likeness(launch, arguments, checked)
        if alike := self._recent.get(likeness):
            library, types = alike
            passed = [(name, type_, arguments[name]) for name, type_ in types]
        else:
            specialization, passed = specialize(launch.kernel, arguments)
            key = specialization, checked, launch.worst_at
            if key not in self._compiled:
                names = [name for name, _, _ in passed]
                _pack(launch, passed)  # a bad argument is refused before the wait for the compiler
                self._compiled[key] = self._compile(names, *key)
            library = self._compiled[key]
            if len(self._recent) >= _RECENT_KEPT:
                self._recent.clear()
            if likeness:
                self._recent[likeness] = library, [(name, type_) for name, type_, _ in passed]
        args = _pack(launch, passed + _for_checks(launch) if checked else passed)
        command = Command.of(library.program, args, launch.grid_xyz)
        return Bound(command, library._name[-11:-3], lambda: _listings(Path(library._name)))

    def _compile(
        self, names: list[str], specialization: Specialization, checked: bool, worst_at: str
    ) -> ctypes.CDLL:
        kernel = specialization.kernel
        identity = (
            (specialization.source_hash, inspect.getfile(kernel.fn)),
            (specialization.text, checked, worst_at),
            (triton.__version__, _compiler_hash()),
        )

        def source() -> str:
            with readable_compile_errors(kernel):
                ir = triton_ir(specialization, with_asserts=checked)
            # A string must not end the C comment. In the IR, \2F is another way to write a slash.
            comment = without_locations(ir).replace("*/", r"*\2F")
            c = lower(ir, checked=checked, names=names, worst_at=worst_at)
            return f"{c}{_IR_BEGINS}{comment}{_IR_ENDS}"

        return self._builder.library(kernel.__name__, identity, source)


def _likeness(launch: Launch, arguments: dict[str, Any], checked: bool) -> Hashable:
    """Equal for launches that differ only in their tensors' memory. None if that is hard to tell."""
    parts: list[object] = [launch.kernel, checked, launch.worst_at]
    for value in arguments.values():
        if type(value) is torch.Tensor:
            parts.append(value.dtype)
        elif value is None or type(value) is int:
            parts.append(value)
        elif type(value) in (float, bool):
            parts.append(repr(value))  # Python finds 1.0 and True equal to 1
        else:
            return None
    return tuple(parts)


def _listings(library: Path) -> dict[str, str]:
    try:
        c, _, ir = library.with_suffix(".c").read_text("utf-8").partition(_IR_BEGINS)
    except OSError:
        return {}  # somebody has tidied the cache
    return {"IR": ir.removesuffix(_IR_ENDS), "C": c}


def _for_checks(launch: Launch) -> list[Passed]:
    """What a checked kernel gets after its own arguments: see compiler/checks.h."""
    flops = launch.flops + launch.flops_per_position * _LONG_CONTEXT
    limit_s = _PATIENCE_S + flops // _SLOWEST_FLOPS_PER_S if launch.is_learners else 0
    timing: list[Passed] = [("limit_s", "i64", limit_s), ("stopwatch", "i64", 0)]
    return [("watched", "*i8", launch.watched), *timing, ("footprints", "*i8", launch.footprints)]


def _pack(launch: Launch, passed: list[Passed]) -> "ctypes.Array[Argument]":
    """The type decides how a value is passed: for `scale: tl.float32`, a 2 is 2.0."""
    args = (Argument * len(passed))()
    for argument, (name, type_, value) in zip(args, passed, strict=True):
        try:
            if type_[0] == "*":
                argument.pointer, argument.bytes = _memory(value)
            elif type_[0] in "iu":
                argument.integer = value
            else:
                argument.real = value
        except TypeError:
            raise ValueError(
                f"{launch.kernel.__name__}: {name} is of type {type(value).__name__}, "
                f"which the cpu device cannot pass as {type_}"
            ) from None
    return args


def _memory(value: Any) -> tuple[int, int]:
    """Where a pointer argument points, and how many bytes it may reach."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr(), _extent(value)
    if isinstance(value, triton.TensorWrapper):  # from `triton.reinterpret`
        return _memory(value.base)
    # A parameter that is annotated as a pointer also takes None, or an address with no known end.
    return (0, 0) if value is None else (operator.index(value), sys.maxsize)


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


@cache
def _compiler_hash() -> str:
    files = sorted(COMPILER_FOLDER.glob("*.[ph]*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
