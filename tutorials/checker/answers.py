"""Reads a learner's file, and turns a call of its function into a `Launch` that any stream can run."""

import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from streamscope.common.limits import LARGEST_ANSWER
from streamscope.common.units import size
from streamscope.runtime.interpreter import triton_is_interpreting
from streamscope.runtime.launch import Launch
from streamscope.runtime.plain_launch import captured_launches
from streamscope.tutorials.checker.exercises import EXERCISES, Arguments, Exercise

# What may be asked of a tensor without touching its elements. `__get__` is any attribute, such as `shape`.
_LOOKS = {
    *("__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point"),
    *("ndimension", "nelement", "numel", "size", "storage_offset", "stride"),
}
_VIEWS = {
    *("__getitem__", "chunk", "contiguous", "detach", "expand", "flatten", "narrow", "permute", "reshape"),
    *("split", "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as"),
}


@dataclass(frozen=True)
class Answer:
    """A learner's function for one exercise."""

    exercise: Exercise
    function: Callable[..., object]
    path: Path

    def launch(self, ours: Launch, arguments: Arguments) -> Launch:
        """The function's launch, in place of ours. It is the same job, so it has the same bytes and FLOPs."""
        with _blaming(self.path), captured_launches() as launches, _NoTorchWork():
            self.function(*arguments.values())
        name = f"{self.path.name}: {self.exercise.function}"
        if len(launches) != 1:
            raise ValueError(
                f"{name} must launch one kernel, on a grid that is not empty, and it launched {len(launches)}"
            )
        (theirs,) = launches
        given = {_memory(value) for value in arguments.values() if isinstance(value, torch.Tensor)}
        for parameter, value in theirs.arguments.items():
            if any(_memory(tensor) not in given for tensor in _tensors_in(value)):
                raise ValueError(
                    f"{name} must use only the tensors that it is given, and {parameter} is another"
                )
        label = ours.label._replace(name=f"yours: {ours.label.name}")
        return replace(
            theirs,
            label=label,
            bytes=ours.bytes,
            flops=ours.flops,
            bytes_per_position=ours.bytes_per_position,
            flops_per_position=ours.flops_per_position,
            family=ours.family,
            is_learners=True,
            checked=True,
        )


def read_answers(file: str) -> list[Answer]:
    """Run a file as a module. Its functions say which exercises it answers, whatever it is called."""
    if triton_is_interpreting():
        raise ValueError("TRITON_INTERPRET is set: unset it, and use --device interpreter")
    path = Path(file).absolute()
    try:
        with path.open("rb") as opened:
            source = opened.read(LARGEST_ANSWER + 1)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    if len(source) > LARGEST_ANSWER:
        raise ValueError(f"{file} is over {size(LARGEST_ANSWER)}, so it is no answer: name a Python file")
    module = ModuleType(f"<{path}>")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.checkcache(str(path))  # Triton reads a kernel's source from there
    sys.path.append(str(path.parent))  # for helpers that lie beside it
    try:
        with _blaming(path):
            exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))

    answers = [
        Answer(exercise, getattr(module, exercise.function), path)
        for exercise in EXERCISES
        if hasattr(module, exercise.function)
    ]
    if not answers:
        names = ", ".join(exercise.function for exercise in EXERCISES)
        raise ValueError(f"{file} answers no exercise: as a starter does, it must define one of {names}")
    for answer in answers:
        _check_signature(answer)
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


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Whatever a learner's Python raises is bad input, and is told with its line."""
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the model's text, or the report
            yield
    except SyntaxError as error:
        place = ":".join(map(str, filter(None, [Path(error.filename or path).name, error.lineno])))
        raise ValueError(f"{place}: {type(error).__name__}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        lines = [f":{f.lineno}" for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        if "active drivers" in cause:
            cause = "a launch while the file is imported. Put it under `if __name__ == '__main__':`."
        raise ValueError(f"{path.name}{lines[-1] if lines else ''}: {cause}") from error


class _NoTorchWork(TorchFunctionMode):
    """The function is called once, before its tensors hold anything, and only its launch is ever run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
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
