"""Runs a kernel's programs one at a time, in an order that the caller chooses. A stream never does that."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from streamscope.runtime.cpu.native import Commands

T = TypeVar("T")
ProgramId = tuple[int, int, int]

_Program = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_STACK_BYTES = 64 << 20  # as a stream's workers have: a program's tiles are on the stack


def one_by_one(kernel: Commands, drive: Callable[[Callable[[ProgramId], str]], T]) -> T:
    """`drive` gets a function that runs one program of a checked kernel, and gives its fault or ""."""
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
