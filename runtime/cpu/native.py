"""The C side as Python sees it: stream.c, commands.c, and a compiled program."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any, TypeVar

from streamscope.runtime.cpu.build import Builder

_SOURCES = ("faults.c", "stream.c", "commands.c")

T = TypeVar("T")
ProgramId = tuple[int, int, int]

_Program = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_STACK_BYTES = 64 << 20  # as a stream's workers have: a program's tiles are on the stack


class Command(ctypes.Structure):
    """One entry of the ring: a program, its arguments, and how many times to run it."""

    _fields_ = (("program", c_void_p), ("args", c_void_p), ("grid", c_int * 3))

    @classmethod
    def of(
        cls, program: Any, args: "ctypes.Array[Any]", grid: tuple[int, int, int] = (1, 1, 1)
    ) -> "Commands":
        """An array of one command. It keeps the program and the arguments alive."""
        commands = (cls * 1)(cls(c_void_p.from_buffer(program), ctypes.addressof(args), grid))
        commands._keep_alive = program, args  # type: ignore[attr-defined]
        return commands


Commands = ctypes.Array[Command]


class _Number(ctypes.Union):
    _fields_ = (("pointer", c_void_p), ("integer", c_int64), ("real", c_double))


class Argument(ctypes.Structure):
    """One argument of a kernel; see compiler/prelude.h."""

    _anonymous_ = ("number",)
    _fields_ = (("number", _Number), ("bytes", c_uint64))


def load_stream_library(builder: Builder) -> ctypes.CDLL:
    source = "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in _SOURCES)
    library = builder.library("stream", source, lambda: source)
    signatures: dict[str, tuple[Any, Any]] = {
        "stream_open": (c_void_p, [c_int]),
        "stream_close": (None, [c_void_p]),
        "stream_enqueue": (None, None),  # converting its arguments would double the cost of a launch
        "stream_run": (c_char_p, None),
        "stream_copy_async": (None, [c_void_p, c_void_p, c_void_p, c_uint64]),
        "stream_wait_event": (None, [c_void_p, c_void_p, c_uint64]),
        "stream_abandon": (None, [c_void_p]),
        "stream_wait_briefly": (c_bool, [c_void_p, c_uint64]),
        "stream_submitted": (c_uint64, [c_void_p]),
        "stream_completed": (c_uint64, [c_void_p]),
        "stream_times": (None, [c_void_p, c_uint64, c_int, POINTER(c_int64)]),
        "stream_fault": (c_char_p, [c_void_p, POINTER(c_uint64)]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def one_by_one(kernel: Commands, drive: Callable[[Callable[[ProgramId], str]], T]) -> T:
    """Runs a checked kernel's programs in an order that the caller chooses, which a stream never does.

    `drive` gets a function that runs one program, and gives its fault or "".
    """
    command = kernel[0]
    program = _Program(command.program)

    def run(program_id: ProgramId) -> str:
        fault = program(command.args, (ctypes.c_int * 3)(*program_id), command.grid)
        return str((fault or b"").decode(errors="replace"))

    usual = threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        try:
            result = thread.submit(drive, run)
        finally:
            threading.stack_size(usual)
        return result.result()
