"""One trial of a learner's answer: on one device, at one size, in one dtype."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch
from triton.runtime.errors import InterpreterError

from streamscope.runtime.compile_errors import KernelCompileError, readable_compile_errors
from streamscope.runtime.device import Device
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Operation
from streamscope.tutorials.checker.answers import Answer
from streamscope.tutorials.checker.examples import Examples
from streamscope.tutorials.checker.exercises import Arguments, Sizes

LONGEST_COMPILE_S = 30.0  # of processor time


class WrongAnswerError(Exception):
    """The kernel is valid, and does the wrong thing."""


def model_dtype(device: Device) -> torch.dtype:
    return device.choose_dtype(None, torch.bfloat16)


@contextmanager
def _compile_time_limit() -> Iterator[None]:
    """Triton unrolls a `tl.static_range` of any length."""
    if threading.current_thread() is not threading.main_thread():  # no other can have a signal's handler
        yield
        return

    def give_up(*_: object) -> NoReturn:
        raise KernelCompileError(
            f"it takes over {LONGEST_COMPILE_S:g} s. For a long loop use range, and not tl.static_range"
        )

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, LONGEST_COMPILE_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@dataclass(frozen=True)
class Trial:
    """Makes the data for one case, and runs a kernel on it."""

    answer: Answer
    device: Device
    sizes: Sizes
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.answer.exercise.describe(self.sizes)}, {str(self.dtype).removeprefix('torch.')}"

    def prepare(self) -> tuple[Launch, Arguments]:
        """Our launch, and what the learner's function gets in its place. New memory, and the same data."""
        exercise = self.answer.exercise
        ours = exercise.example(Examples(self.device, self.dtype), *self.sizes)
        arguments = exercise.arguments(ours)
        assert arguments
        return ours, arguments

    def bind(self, launch: Launch) -> Operation:
        with readable_compile_errors(launch.kernel), _compile_time_limit():
            return self.device.bind(launch)

    def run(self, launch: Launch) -> str | None:
        """Gives the fault, if there is one."""
        stream = self.device.stream()
        try:
            stream.enqueue(self.bind(launch))
            stream.synchronize()
        except KernelFaultError as fault:
            return str(fault).rpartition(" faulted at ")[2]
        except InterpreterError as error:
            raise ValueError(f"{launch.kernel.__name__} failed in the interpreter: {error}") from error
        return None
