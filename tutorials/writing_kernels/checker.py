"""Runs a learner's kernel against the reference on awkward sizes, then times it beside ours."""

import linecache
import re
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from triton.runtime.errors import InterpreterError, OutOfResources

from streamscope.runtime.compile_errors import readable_compile_errors
from streamscope.runtime.cpu.compiler.ir import UnsupportedKernelError
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.device import Device
from streamscope.runtime.errors import DeviceUnavailableError, KernelFaultError
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Operation
from streamscope.tutorials.writing_kernels.answers import Answer
from streamscope.tutorials.writing_kernels.examples import Examples
from streamscope.tutorials.writing_kernels.exercises import Arguments, Sizes

# Relative and absolute, for values near 1. With 16 bits, it leaves room to round an intermediate result.
_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
_ROUNDS = 7
_ROUND_S = 0.02
_MOST_LAUNCHES = 500


class WrongAnswerError(Exception):
    """The kernel is valid, and does the wrong thing."""


def check(answer: Answer, device: Device[Any], say: Callable[[str], None]) -> None:
    """Raises WrongAnswerError at the first mistake."""
    if device.kind != "interpreter":
        try:
            # Only `cpu` checks bounds, so it goes before a GPU. One worker always meets the same fault first.
            _check_sizes(answer, CpuDevice(threads=1), say)
        except (UnsupportedKernelError, DeviceUnavailableError) as refusal:
            if device.kind == "cpu":
                raise
            say(f"  skipped: {refusal}")
    if device.kind != "cpu":
        _check_sizes(answer, device, say)
    if device.kind != "interpreter":  # its speed says nothing about a kernel's
        _compare_speed(answer, device, say)


def _check_sizes(answer: Answer, device: Device[Any], say: Callable[[str], None]) -> None:
    exercise = answer.exercise
    say(f"{exercise.function} on {device.kind}, {'' if device.kind == 'cpu' else 'not '}bounds-checked")
    cases = [(sizes, torch.float32) for sizes in exercise.awkward_sizes]
    for sizes, dtype in dict.fromkeys([*cases, (exercise.awkward_sizes[-1], _model_dtype(device))]):
        mistake = _find_mistake(answer, device, sizes, dtype)
        say(f"  {'WRONG' if mistake else 'ok':<7}{_describe(answer, sizes, dtype)}")
        if mistake:
            raise WrongAnswerError(mistake + _quoted_line(answer, mistake))


def _quoted_line(answer: Answer, mistake: str) -> str:
    place = re.search(rf"^{re.escape(answer.path.name)}:(\d+):", mistake, re.MULTILINE)
    return f"\n    {linecache.getline(str(answer.path), int(place[1])).strip()}" if place else ""


def _model_dtype(device: Device[Any]) -> torch.dtype:
    return device.choose_dtype(None, torch.bfloat16)


def _describe(answer: Answer, sizes: Sizes, dtype: torch.dtype) -> str:
    return f"{answer.exercise.describe(sizes)}, {str(dtype).removeprefix('torch.')}"


def _prepare(
    answer: Answer, device: Device[Any], sizes: Sizes, dtype: torch.dtype
) -> tuple[Launch, Arguments]:
    ours = answer.exercise.example(Examples(device, dtype), *sizes)
    arguments = answer.exercise.arguments(ours)
    assert arguments
    return ours, arguments


def _bind(device: Device[Any], launch: Launch) -> Operation[Any]:
    try:
        with readable_compile_errors(launch.kernel):
            return device.bind(launch)
    except OutOfResources as error:
        raise ValueError(f"{launch.kernel.__name__} does not fit this GPU: {error}") from error


def _fault_of(device: Device[Any], launch: Launch) -> str | None:
    stream = device.stream()
    try:
        stream.enqueue(_bind(device, launch))
        stream.synchronize()
    except KernelFaultError as fault:
        return str(fault).rpartition(" faulted at ")[2]
    except InterpreterError as error:
        raise ValueError(f"{launch.kernel.__name__} failed in the interpreter: {error}") from error
    return None


def _on_host(device: Device[Any], value: Any) -> Any:
    """A copy of an argument, with floats as float64."""
    if not isinstance(value, torch.Tensor):
        return value
    buffer, stream = device.host_buffer(tuple(value.shape), value.dtype), device.stream()
    stream.copy("argument", buffer, value)
    stream.synchronize()
    return buffer.tensor.double() if value.is_floating_point() else buffer.tensor


def _find_mistake(answer: Answer, device: Device[Any], sizes: Sizes, dtype: torch.dtype) -> str | None:
    ours, arguments = _prepare(answer, device, sizes, dtype)
    expected = {name: _on_host(device, value) for name, value in arguments.items()}
    answer.exercise.reference(**expected)
    if fault := _fault_of(device, answer.launch(ours, arguments)):
        return fault

    # Inputs are compared too: a kernel must leave them as they were.
    for name, wanted in expected.items():
        if not isinstance(wanted, torch.Tensor):
            continue
        got, tolerance = _on_host(device, arguments[name]), _TOLERANCES[dtype]
        is_wrong = ~torch.isclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        if is_wrong.any():
            index = tuple(is_wrong.nonzero()[0].tolist())
            right = "left alone" if wanted[index].isnan() else f"{wanted[index]:.6g}"
            mistake = (
                f"{name}{list(index)} is {got[index]:.6g}, and should be {right}. "
                f"Wrong elements: {int(is_wrong.sum())} of {is_wrong.numel()}."
            )
            if device.kind == "cpu":
                mistake += f"\n{_who_wrote(answer, device, sizes, dtype, name, index)}"
            return mistake
    return None


def _who_wrote(
    answer: Answer, device: Device[Any], sizes: Sizes, dtype: torch.dtype, name: str, index: Sizes
) -> str:
    """Run again from the same data, and stop at the first store to the element."""
    ours, arguments = _prepare(answer, device, sizes, dtype)
    launch = replace(answer.launch(ours, arguments), watched=arguments[name][index])
    return _fault_of(device, launch) or f"No store reached it, with a grid of {launch.grid}."


def _compare_speed(answer: Answer, device: Device[Any], say: Callable[[str], None]) -> None:
    sizes, dtype = answer.exercise.timed_sizes, _model_dtype(device)
    ours, arguments = _prepare(answer, device, sizes, dtype)
    theirs = answer.launch(ours, arguments)
    if re.search(r"^[^#\n]*\b(device_)?print\(", theirs.source, re.MULTILINE):
        say("not timed, since it prints")
        return
    if fault := _fault_of(device, theirs):  # it is about to run with no checks
        raise WrongAnswerError(f"{fault}\nThat was with {_describe(answer, sizes, dtype)}.")
    timers = {"yours": _timer(device, replace(theirs, checked=False)), "ours": _timer(device, ours)}
    rounds = [[timer() for timer in timers.values()] for _ in range(_ROUNDS)]  # in turns, to share any noise
    say(f"speed on {device.describe()}, for {_describe(answer, sizes, dtype)}")
    for name, times in zip(timers, zip(*rounds, strict=True), strict=True):
        best = min(times)
        rates = f"{ours.bytes / best / 1e9:8.1f} GB/s{ours.flops / best / 1e9:9.1f} GFLOP/s"
        say(f"  {name:<7}{best * 1e6:10.1f} µs{rates}")


def _timer(device: Device[Any], launch: Launch) -> Callable[[], float]:
    """Gives the seconds for one launch, from a graph of many, so that the host's share does not count."""
    kernel, stream = _bind(device, launch), device.stream()
    device.warm_up([kernel])

    def seconds(graph: Any) -> float:
        start = perf_counter()
        stream.replay(graph)
        stream.synchronize()
        return (perf_counter() - start) / len(graph.kernels)

    count = max(1, min(_MOST_LAUNCHES, int(_ROUND_S / seconds(device.capture([kernel])))))
    many = device.capture([kernel] * count)
    return lambda: seconds(many)
