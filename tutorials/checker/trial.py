"""One trial of a learner's answer: on one device, at one size, in one dtype."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, NoReturn

import torch
from triton.runtime.errors import InterpreterError

from streamscope.compiler.compile_errors import KernelCompileError, readable_compile_errors
from streamscope.runtime.device import Device
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Operation
from streamscope.tutorials.checker.answers import Answer
from streamscope.tutorials.checker.examples import Examples
from streamscope.tutorials.checker.homework import Arguments, Sizes

LONGEST_COMPILE_S = 30.0  # of processor time
# Relative and absolute, for values near 1. With 16 bits, it leaves room to round an intermediate result.
_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}

Tensors = dict[str, torch.Tensor]


class Outcome(NamedTuple):
    """What one run left behind."""

    fault: str | None
    got: Tensors
    wrong: Tensors  # a mask for each tensor that has a wrong element

    @property
    def is_right(self) -> bool:
        return not (self.fault or self.wrong)


def tensors_of(arguments: Arguments) -> Tensors:
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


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
    is_extreme: bool = False
    instead: Tensors = field(default_factory=dict)  # other values for these arguments. Only on `cpu`

    def __str__(self) -> str:
        text = f"{self.answer.exercise.describe(self.sizes)}, {str(self.dtype).removeprefix('torch.')}"
        return f"{text}, extreme values" if self.is_extreme else text

    def prepare(self) -> tuple[Launch | None, Arguments]:
        examples = Examples(self.device, self.dtype, is_extreme=self.is_extreme)
        ours, arguments = self.answer.exercise.prepare(examples, self.sizes)
        for name, values in self.instead.items():
            arguments[name].copy_(values)
        return ours, arguments

    @cached_property
    def before(self) -> Arguments:
        """The arguments on the host, as the kernel gets them."""
        return self._on_host(self.prepare()[1])

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        """A result in fp32 must be as exact from 16-bit inputs: the reference gets the same ones."""
        return {name: each.dtype for name, each in tensors_of(self.prepare()[1]).items()}

    @cached_property
    def expected(self) -> Tensors:
        return self.reference(self.before)

    def reference(self, arguments: Arguments) -> Tensors:
        arguments = deepcopy(arguments)
        self.answer.exercise.reference(**arguments)
        return tensors_of(arguments)

    def attempt(self, worst_at: str = "") -> Outcome:
        ours, arguments = self.prepare()
        fault = self.run(replace(self.answer.launch(ours, arguments), worst_at=worst_at))
        return Outcome(fault, {}, {}) if fault else self.outcome(arguments)

    def outcome(self, arguments: Arguments) -> Outcome:
        """Inputs are compared too: a kernel must leave them as they were."""
        got = tensors_of(self._on_host(arguments))
        return Outcome(None, got, self.differences(got, self.expected))

    def differences(self, got: Tensors, wanted: Tensors) -> Tensors:
        masks = {}
        for name, values in got.items():
            usual = _TOLERANCES.get(self._dtypes[name], _TOLERANCES[self.dtype])
            tolerance = usual if values.is_floating_point() else 0
            masks[name] = ~torch.isclose(values, wanted[name], tolerance, tolerance, equal_nan=True)
        return {name: mask for name, mask in masks.items() if mask.any()}

    def _on_host(self, arguments: Arguments) -> Arguments:
        """A copy, with floats as float64."""
        copies, stream = {}, self.device.stream()
        for name, tensor in tensors_of(arguments).items():
            buffer = self.device.host_buffer(tuple(tensor.shape), tensor.dtype)
            stream.copy("argument", buffer, tensor)
            stream.synchronize()
            copies[name] = buffer.tensor.double() if tensor.is_floating_point() else buffer.tensor
        return arguments | copies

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
