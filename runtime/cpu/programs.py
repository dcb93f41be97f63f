"""From a launch to a command for the ring: the compiled program, and its arguments packed for C."""

import ctypes
import hashlib
import inspect
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

from streamscope.runtime.compile_errors import readable_compile_errors
from streamscope.runtime.cpu.build import Builder
from streamscope.runtime.cpu.compiler.frontend import Specialization, triton_ir
from streamscope.runtime.cpu.compiler.lowering import lower
from streamscope.runtime.cpu.native import Argument, Command
from streamscope.runtime.device import Bound
from streamscope.runtime.launch import Launch
from streamscope.runtime.listings import without_locations

# Each C file ends with the IR that it was made from.
_IR_BEGINS, _IR_ENDS = "\n/* Triton IR\n\n", "\n*/\n"

_POINTER_TYPES = {
    torch.bool: "*i1",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


class Programs:
    """Compiles each specialization of a kernel once."""

    def __init__(self, builder: Builder, *, checked: bool) -> None:
        self._builder = builder
        self._checked = checked
        self._compiled: dict[tuple[Specialization, bool], ctypes.CDLL] = {}

    def bind(self, launch: Launch) -> Bound:
        specialization, values = specialize(launch)
        checked = self._checked or launch.checked
        if (specialization, checked) not in self._compiled:
            self._compiled[specialization, checked] = self._compile(specialization, checked)
        if checked:
            values.append(0 if launch.watched is None else launch.watched)
        args = (Argument * len(values))()
        for argument, value in zip(args, values, strict=True):
            if isinstance(value, torch.Tensor):
                argument.pointer, argument.bytes = value.data_ptr(), _extent(value)
            elif isinstance(value, float):
                argument.real = value
            else:
                argument.integer = value
        library = self._compiled[specialization, checked]
        command = Command.of(library.program, args, launch.grid_xyz)
        return Bound(command, library._name[-11:-3], lambda: _listings(Path(library._name)))

    def _compile(self, specialization: Specialization, checked: bool) -> ctypes.CDLL:
        kernel = specialization.kernel
        identity = (
            (specialization.source_hash, inspect.getfile(kernel.fn)),
            (specialization.types, specialization.constants, checked),
            (triton.__version__, _compiler_hash()),
        )

        def source() -> str:
            with readable_compile_errors(kernel):
                ir = triton_ir(specialization, with_asserts=checked)
            return f"{lower(ir, checked=checked)}{_IR_BEGINS}{without_locations(ir)}{_IR_ENDS}"

        return self._builder.library(kernel.__name__, identity, source)


def _listings(library: Path) -> dict[str, str]:
    try:
        c, _, ir = library.with_suffix(".c").read_text("utf-8").partition(_IR_BEGINS)
    except OSError:
        return {}  # somebody has tidied the cache
    return {"IR": ir.removesuffix(_IR_ENDS), "C": c}


def specialize(launch: Launch) -> tuple[Specialization, list[Any]]:
    """Split a launch's arguments into what the compiler needs to know, and what is passed when it runs."""
    types, constants, values = [], [], []
    for parameter, value in zip(launch.kernel.params, launch.arguments.values(), strict=True):
        # Like Triton, take a 1 for a constant. That is how a stride argument gives contiguous rows.
        is_one = type(value) is int and value == 1 and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or is_one:
            constants.append((parameter.name, value))
        else:
            types.append((parameter.name, _type_name(value)))
            values.append(value)
    return Specialization(launch.kernel, tuple(types), tuple(constants)), values


def _type_name(value: torch.Tensor | int | float) -> str:
    if isinstance(value, torch.Tensor):
        if value.dtype not in _POINTER_TYPES:
            raise ValueError(f"the cpu device does not support tensors of {value.dtype}")
        return _POINTER_TYPES[value.dtype]
    if isinstance(value, float):
        return "fp32"
    return "i1" if isinstance(value, bool) else "i32" if -(2**31) <= value < 2**31 else "i64"


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


@cache
def _compiler_hash() -> str:
    files = sorted(Path(__file__).with_name("compiler").glob("*.[ph]*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
