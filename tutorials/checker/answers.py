"""Reads a learner's file, and turns a call of its function into a `Launch` that any stream can run."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import DriverConfig

from streamscope.common.paths import short_path
from streamscope.runtime.interpreter.device import triton_is_interpreting
from streamscope.runtime.launch import Launch
from streamscope.runtime.plain_launch import captured_launches
from streamscope.tutorials.checker.exercises import EXERCISES, Exercise
from streamscope.tutorials.checker.homework import Arguments
from streamscope.tutorials.checker.learners_file import blaming, import_file
from streamscope.tutorials.checker.verdict import WrongAnswerError

# What may be asked of a tensor without touching its elements. `__get__` is any attribute, such as `shape`.
_LOOKS = {
    *("__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point"),
    *("device", "get_device", "ndimension", "nelement", "numel", "size", "storage_offset", "stride"),
}
_VIEWS = {
    *("__getitem__", "chunk", "contiguous", "detach", "expand", "flatten", "narrow", "permute", "reshape"),
    *("split", "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as"),
}
_GPU = torch.device("cuda", 0)
_AS_ON_A_GPU = {"is_cuda": True, "is_cpu": False, "device": _GPU, "get_device": 0}
_PROPERTIES = SimpleNamespace(name="streamscope's cpu device", multi_processor_count=6, major=8, minor=0)
_QUESTIONS: dict[str, Any] = {
    "device": nullcontext,
    "current_device": lambda: 0,
    "get_device_properties": lambda device=None: _PROPERTIES,
}
_EMPTY_GRID = " A grid with a 0 in it launches nothing: // rounds down, and triton.cdiv rounds up."


@dataclass(frozen=True)
class Answer:
    """A learner's function for one exercise."""

    exercise: Exercise
    function: Callable[..., object]
    path: Path

    def launch(self, ours: Launch | None, arguments: Arguments) -> Launch:
        """The function's launch, in place of ours. It is the same job, so it has the same bytes and FLOPs."""
        _check_signature(self)
        _check_autotuning(self)
        has_gpu = patch.object(torch.cuda, "is_available", lambda: True)
        with (
            blaming(self.path),
            _as_if_with_a_gpu(),
            has_gpu,
            captured_launches() as launches,
            _NoTorchWork(),
        ):
            self.function(*arguments.values())
        name = f"{self.path.name}: {self.exercise.function}"
        if len(launches) != 1:
            hint = "" if launches else _EMPTY_GRID
            raise ValueError(f"{name} must launch one kernel, and it launched {len(launches)}.{hint}")
        (theirs,) = launches
        if theirs.num_warps & (theirs.num_warps - 1):
            raise ValueError(f"{name} has num_warps={theirs.num_warps}, and a GPU needs a power of 2.")
        given = {_memory(value) for value in arguments.values() if isinstance(value, torch.Tensor)}
        for parameter, value in theirs.arguments.items():
            if any(_memory(tensor) not in given for tensor in _tensors_in(value)):
                raise ValueError(
                    f"{name} must use only the tensors that it is given, and {parameter} is another. "
                    "If it is a copy from .contiguous() or .reshape(), pass the view and its stride instead."
                )
        theirs = replace(theirs, is_learners=True, checked=True)
        if ours is None:
            return theirs
        label = ours.label._replace(name=f"yours: {ours.label.name}")
        return replace(
            theirs,
            label=label,
            bytes=ours.bytes,
            flops=ours.flops,
            bytes_per_position=ours.bytes_per_position,
            flops_per_position=ours.flops_per_position,
            family=ours.family,
        )


def read_answers(file: str, exercises: Sequence[Exercise] = EXERCISES) -> list[Answer]:
    """Run a file as a module. Its functions say which exercises it answers, whatever it is called."""
    if triton_is_interpreting():
        raise ValueError("TRITON_INTERPRET is set: unset it, and use --device interpreter")
    with _as_if_with_a_gpu():
        module = import_file(file)
    answers = [
        Answer(exercise, getattr(module, exercise.function), Path(file).absolute())
        for exercise in exercises
        if hasattr(module, exercise.function)
    ]
    if not answers:
        names = ", ".join(exercise.function for exercise in exercises)
        which = "one of " if len(exercises) > 1 else ""
        puzzles = ". For a puzzle, keep the name that its starter has." if exercises is EXERCISES else ""
        raise ValueError(f"{short_path(file)} answers no exercise: it must define {which}{names}{puzzles}")
    return answers


def _check_signature(answer: Answer) -> None:
    name, parameters = answer.exercise.function, answer.exercise.parameters
    wanted = f"{answer.path.name}: {name} must be a plain function of ({', '.join(parameters)})"
    if not inspect.isfunction(answer.function):
        raise ValueError(f"{wanted}, which launches your kernel. Give the kernel another name.")
    try:
        inspect.signature(answer.function).bind(*parameters)
    except TypeError:
        raise ValueError(wanted) from None


def _check_autotuning(answer: Answer) -> None:
    """Here the first config is taken at once, so the runs that a GPU would time do not show."""
    for each in getattr(answer.function, "__globals__", {}).values():
        is_timed = isinstance(each, Autotuner) and len(each.configs) > 1
        is_used = is_timed and each.base_fn.__name__ in answer.function.__code__.co_names
        if is_used and answer.exercise.is_in_place and not (each.restore_value or each.user_defined_pre_hook):
            raise WrongAnswerError(
                "On a GPU, autotune runs the kernel many times to time it, and each run would change x "
                "again. Give it restore_value=[...], with the name of x's parameter."
            )


class _NoDriver:
    """Triton's tutorials ask its driver for the device, as they are imported."""

    def get_active_torch_device(self) -> torch.device:
        return _GPU

    def __getattr__(self, name: str) -> Any:
        raise ValueError(
            "this needs a GPU. If it is a launch or a test of your own, put it under "
            "`if __name__ == '__main__':`."
        )


@contextmanager
def _as_if_with_a_gpu() -> Iterator[None]:
    """An answer that is written for a GPU may name its device, and make that the current one."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(patch.object(DriverConfig, "active", _NoDriver()))
            stack.enter_context(patch.multiple(torch.cuda, **_QUESTIONS))
        yield


class _NoTorchWork(TorchFunctionMode):
    """The function is called once, before its tensors hold anything, and only its launch is ever run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        asked = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        if asked in _AS_ON_A_GPU and func is not torch.device and args[0].is_cpu:
            return _AS_ON_A_GPU[asked]  # so that an answer may assert `x.is_cuda`
        if name in _LOOKS | _VIEWS:
            return func(*args, **kwargs or {})
        raise ValueError(
            f"torch's `{name}` cannot be used here. This function is called before the tensors hold their "
            "values, so it may only look at shapes and take views: do the rest in the kernel."
        )


def _tensors_in(argument: object) -> Iterator[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors_in(item)


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
