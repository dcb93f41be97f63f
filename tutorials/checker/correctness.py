"""Runs a learner's kernel against the reference on awkward sizes, then times it beside ours."""

import linecache
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import perf_counter

import torch
from rich.console import Console

from streamscope.compiler.ir import UnsupportedKernelError
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.device import Device
from streamscope.runtime.errors import DeviceUnavailableError
from streamscope.runtime.operations import Graph, Operation
from streamscope.tutorials.checker.accesses import Accesses
from streamscope.tutorials.checker.answers import Answer
from streamscope.tutorials.checker.diagnosis import wrong_value
from streamscope.tutorials.checker.mistakes import culprit, find_mistake
from streamscope.tutorials.checker.picture import picture
from streamscope.tutorials.checker.trial import Trial, model_dtype
from streamscope.tutorials.checker.verdict import Request, WrongAnswerError

_ROUNDS = 7
_ROUND_S = 0.02
_MOST_LAUNCHES = 500


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Triton repeats a warning each time that it compiles, which is many times for one check."""
    show = cache(lambda text: print(text, file=sys.stderr))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, category, filename, lineno, file=None, line=None: show(
            f"{Path(filename).name}:{lineno}: warning: {message}"
        )
        yield


@_each_warning_once()
def check(answer: Answer, device: Device, request: Request) -> None:
    """Raises WrongAnswerError at the first mistake."""
    if device.kind != "interpreter":
        try:
            # Only `cpu` checks bounds, so it goes before a GPU. One worker always meets the same fault first.
            _check_sizes(answer, CpuDevice(threads=1), request)
        except (UnsupportedKernelError, DeviceUnavailableError) as refusal:
            if device.kind == "cpu":
                raise
            _say(request, f"  skipped: {refusal}")
    if device.kind != "cpu":
        _check_sizes(answer, device, request)
    if device.kind != "interpreter" and answer.exercise.timed_sizes:  # an interpreter's speed says nothing
        _compare_speed(answer, device, request)


def _say(request: Request, text: str) -> None:
    if request.shows_details:
        print(text, flush=True)


def trials_of(answer: Answer, device: Device) -> list[Trial]:
    """The plainest go first, since a mistake is easiest to understand there."""
    exercise = answer.exercise
    trials = [Trial(answer, device, sizes, torch.float32) for sizes in exercise.awkward_sizes]
    if not exercise.timed_sizes:  # an instructor's exercise makes its own values
        return trials
    first, last = trials[0], trials[-1]
    if (dtype := model_dtype(device)) != torch.float32:
        trials.append(replace(last, dtype=dtype))
    trials += [replace(each, is_extreme=True) for each in (first, last)]
    if device.kind == "cpu":  # the interpreter is too slow for these, and a GPU has less room for tiles
        trials += [replace(first, sizes=sizes) for sizes in exercise.large_sizes]
    return trials


def _check_sizes(answer: Answer, device: Device, request: Request) -> None:
    is_cpu, drawn = device.kind == "cpu", None
    _say(request, f"{answer.exercise.function} on {device.kind}, {'' if is_cpu else 'not '}bounds-checked")
    for trial in trials_of(answer, device):
        mistake, accesses = find_mistake(trial) if is_cpu else (_wrong_result(trial), None)
        _say(request, f"  {'WRONG' if mistake else 'ok':<7}{trial}")
        if mistake:
            drawn = accesses
            break
    if drawn and request.shows_details:
        _draw(drawn, request.program)
    if mistake:
        which = "" if request.shows_details else f"\nThat was with {trial}."
        raise WrongAnswerError(_with_quoted_line(answer, mistake) + which)


def _wrong_result(trial: Trial) -> str | None:
    outcome = trial.attempt()
    return None if outcome.is_right else outcome.fault or wrong_value(trial, outcome)


def _draw(accesses: Accesses, program: int | None) -> None:
    if program is not None and not 0 <= program < accesses.n_programs:
        print(
            f"\nThere is no program {program}: the grid {accesses.grid} has 0 to {accesses.n_programs - 1}."
        )
        program = None
    follow = culprit(accesses) if program is None else program
    if follow % accesses.n_programs != accesses.followed:
        accesses = Accesses(
            accesses.trial, backwards=accesses.is_backwards, follow=follow, worst_at=accesses.worst_at
        )
    Console().print(picture(accesses))


def _with_quoted_line(answer: Answer, mistake: str) -> str:
    def quoted(found: re.Match[str]) -> str:
        return f"{found[0]}\n    {linecache.getline(str(answer.path), int(found[1])).strip()}"

    return re.sub(rf"^{re.escape(answer.path.name)}:(\d+):.*", quoted, mistake, flags=re.MULTILINE)


def _compare_speed(answer: Answer, device: Device, request: Request) -> None:
    """At a real model's size. With no details to show, it only makes sure that the kernel runs there."""
    trial = Trial(answer, device, answer.exercise.timed_sizes, model_dtype(device))
    ours, arguments = trial.prepare()
    assert ours
    theirs = answer.launch(ours, arguments)
    if re.search(r"^[^#\n]*\b(device_)?print\(", theirs.source, re.MULTILINE):
        _say(request, "not timed, since it prints")
        return
    if fault := trial.run(theirs):  # it is about to run with no checks
        raise WrongAnswerError(f"{fault}\nThat was with {trial}.")
    if not request.shows_details:
        return
    launches = {"yours": replace(theirs, checked=False), "ours": ours}
    timers = {name: _timer(device, trial.bind(launch)) for name, launch in launches.items()}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS)]  # in turns
    _say(request, f"speed on {device.describe()}, for {trial}")
    for name in timers:
        best = min(times[name] for times in rounds)
        rates = f"{ours.bytes / best / 1e9:8.1f} GB/s{ours.flops / best / 1e9:9.1f} GFLOP/s"
        _say(request, f"  {name:<7}{best * 1e6:10.1f} µs{rates}")


def _timer(device: Device, kernel: Operation) -> Callable[[], float]:
    """Gives the seconds for one launch, from a graph of many, so that the host's share does not count."""
    stream = device.stream()
    device.warm_up([kernel])

    def seconds(graph: Graph) -> float:
        start = perf_counter()
        stream.replay(graph)
        stream.synchronize()
        return (perf_counter() - start) / len(graph.kernels)

    count = max(1, min(_MOST_LAUNCHES, int(_ROUND_S / seconds(device.capture([kernel])))))
    many = device.capture([kernel] * count)
    return lambda: seconds(many)
