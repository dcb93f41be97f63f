"""Runs a learner's kernel against the reference on awkward sizes, then times it beside ours."""

import linecache
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from streamscope.runtime.cpu.compiler.ir import UnsupportedKernelError
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.device import Device
from streamscope.runtime.errors import DeviceUnavailableError
from streamscope.tutorials.checker.answers import Answer
from streamscope.tutorials.checker.speed import compare_speed
from streamscope.tutorials.checker.trial import Trial, WrongAnswerError, model_dtype

# Relative and absolute, for values near 1. With 16 bits, it leaves room to round an intermediate result.
_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def check(answer: Answer, device: Device, say: Callable[[str], None]) -> None:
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
        compare_speed(answer, device, say)


def _check_sizes(answer: Answer, device: Device, say: Callable[[str], None]) -> None:
    exercise = answer.exercise
    say(f"{exercise.function} on {device.kind}, {'' if device.kind == 'cpu' else 'not '}bounds-checked")
    trials = [Trial(answer, device, sizes, torch.float32) for sizes in exercise.awkward_sizes]
    if (dtype := model_dtype(device)) != torch.float32:
        trials.append(replace(trials[-1], dtype=dtype))
    for trial in trials:
        mistake = _find_mistake(trial)
        say(f"  {'WRONG' if mistake else 'ok':<7}{trial}")
        if mistake:
            raise WrongAnswerError(mistake + _quoted_line(answer, mistake))


def _quoted_line(answer: Answer, mistake: str) -> str:
    place = re.search(rf"^{re.escape(answer.path.name)}:(\d+):", mistake, re.MULTILINE)
    return f"\n    {linecache.getline(str(answer.path), int(place[1])).strip()}" if place else ""


def _on_host(device: Device, value: Any) -> Any:
    """A copy of an argument, with floats as float64."""
    if not isinstance(value, torch.Tensor):
        return value
    buffer, stream = device.host_buffer(tuple(value.shape), value.dtype), device.stream()
    stream.copy("argument", buffer, value)
    stream.synchronize()
    return buffer.tensor.double() if value.is_floating_point() else buffer.tensor


def _find_mistake(trial: Trial) -> str | None:
    answer, device = trial.answer, trial.device
    ours, arguments = trial.prepare()
    expected = {name: _on_host(device, value) for name, value in arguments.items()}
    answer.exercise.reference(**expected)
    if fault := trial.run(answer.launch(ours, arguments)):
        return fault

    # Inputs are compared too: a kernel must leave them as they were.
    for name, wanted in expected.items():
        if not isinstance(wanted, torch.Tensor):
            continue
        got, tolerance = _on_host(device, arguments[name]), _TOLERANCES[trial.dtype]
        is_wrong = ~torch.isclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        if is_wrong.any():
            index = tuple(is_wrong.nonzero()[0].tolist())
            right = "left alone" if wanted[index].isnan() else f"{wanted[index]:.6g}"
            mistake = (
                f"{name}{list(index)} is {got[index]:.6g}, and should be {right}. "
                f"Wrong elements: {int(is_wrong.sum())} of {is_wrong.numel()}."
            )
            if device.kind == "cpu":
                mistake += f"\n{_who_wrote(trial, name, index)}"
            return mistake
    return None


def _who_wrote(trial: Trial, name: str, index: tuple[int, ...]) -> str:
    """Run again from the same data, and stop at the first store to the element."""
    ours, arguments = trial.prepare()
    launch = replace(trial.answer.launch(ours, arguments), watched=arguments[name][index])
    return trial.run(launch) or f"No store reached it, with a grid of {launch.grid}."
