"""An exercise that an instructor has defined in a file. tutorials/instructors.md has the format."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch

from streamscope.common.paths import short_path
from streamscope.tutorials.checker.learners_file import blaming, import_file

Arguments = dict[str, Any]
Sizes = tuple[float, ...]  # for what makes the arguments


class Homework:
    """Making one tries it out, so that a mistake in it is never taken for a student's."""

    def __init__(self, file: str) -> None:
        self._path, defined = Path(file).absolute(), vars(import_file(file))
        if missing := [
            name for name in ("FUNCTION", "SIZES", "arguments", "reference") if name not in defined
        ]:
            raise ValueError(f"{short_path(file)} is no exercise: it must define {', '.join(missing)}")
        self.name = self.function = defined["FUNCTION"]
        self.reference, self.make = defined["reference"], defined["arguments"]
        self.most_waits = defined.get("MOST_WAITS")  # None for a kernel
        self._made: dict[Sizes, Arguments] = {}
        with blaming(self._path), torch.random.fork_rng(devices=[]):
            if not (isinstance(self.function, str) and self.function.isidentifier()):
                raise ValueError("FUNCTION must be the name that a student's function has, as a string")
            if self.most_waits is not None and (type(self.most_waits) is not int or self.most_waits < 0):
                raise ValueError("MOST_WAITS must be a whole number, 0 or more")
            self.sizes = [
                tuple(each) if isinstance(each, tuple | list) else (each,) for each in defined["SIZES"]
            ]
            if not self.sizes:
                raise ValueError("SIZES is empty, so every answer would pass")
            torch.manual_seed(0)
            for sizes in self.sizes:
                self._try_out(sizes)

    def _try_out(self, sizes: Sizes) -> None:
        made, parameters = self.make(*sizes), list(inspect.signature(self.reference).parameters)
        if not isinstance(made, dict) or set(made) != set(parameters):
            raise ValueError(f"`arguments` must return a dict with the keys {', '.join(parameters)}")
        self._made[sizes] = {name: made[name] for name in parameters}
        after = self.arguments(sizes)
        result = self.reference(**after)
        if self.most_waits is not None:
            if not isinstance(result, torch.Tensor | int | float):
                raise ValueError("with MOST_WAITS, `reference` must return a tensor or a number")
        elif not any(_differs(made[name], value) for name, value in after.items()):
            raise ValueError("`reference` must write its result into an argument, as in: out[:] = ...")

    def arguments(self, sizes: Sizes) -> Arguments:
        """On the host, and the same each time."""
        return copy.deepcopy(self._made[sizes])

    def describe(self, sizes: Sizes) -> str:
        names = inspect.signature(self.make).parameters
        return ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=False))


def _differs(before: Any, after: Any) -> bool:
    return isinstance(before, torch.Tensor) and not before.isclose(after, 0, 0, equal_nan=True).all()
