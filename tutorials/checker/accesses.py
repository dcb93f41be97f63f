"""Which program loads and stores each element, from a run of the learner's kernel one program at a time."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np
from numpy.typing import NDArray

from streamscope.runtime.cpu.native import ProgramId, one_by_one
from streamscope.tutorials.checker.trial import Trial, tensors_of

LOADS, STORES, ATOMICS = range(3)  # as in compiler/checks.h
MOST_PROGRAMS = 50_000
STRAY = " outside "  # in the fault of an access that left its tensor


class Uses:
    """Of one tensor. Each array is [kind of access, element], and programs go by their numbers."""

    def __init__(self, n_elements: int) -> None:
        self.count, self.first, self.last = (np.zeros((3, n_elements), np.int32) for _ in range(3))
        self.by_followed = np.zeros((3, n_elements), bool)
        self.marks = np.zeros((3, 1 + n_elements), np.uint8)  # the kernel sets these, after a flag for "any"

    def note(self, program: int, *, is_followed: bool) -> None:
        for kind in np.flatnonzero(self.marks[:, 0]):
            used = np.flatnonzero(self.marks[kind, 1:].view(bool))
            self.first[kind, used[self.count[kind, used] == 0]] = self.last[kind, used] = program
            self.count[kind, used] += 1
            self.by_followed[kind, used] |= is_followed
            self.marks[kind] = 0

    @property
    def is_written(self) -> NDArray[np.bool_]:
        return np.asarray(self.count[STORES] + self.count[ATOMICS] > 0)


class Accesses:
    """A program that strays is stopped there, and the others still run."""

    def __init__(self, trial: Trial, *, backwards: bool = False, follow: int = 0, worst_at: str = "") -> None:
        ours, arguments = trial.prepare()
        launch, tensors = trial.answer.launch(ours, arguments), tensors_of(arguments)
        self.trial, self.grid, self.n_programs = trial, launch.grid, prod(launch.grid)
        self.followed, self.is_backwards, self.worst_at = follow % self.n_programs, backwards, worst_at
        self.uses = {name: Uses(tensor.numel()) for name, tensor in tensors.items()}
        self.faults: dict[int, str] = {}
        footprints = np.zeros((len(tensors) + 1, 7), np.uint64)
        for row, (name, tensor) in zip(footprints, tensors.items(), strict=False):
            cells = [marks.ctypes.data + 1 for marks in self.uses[name].marks]
            row[:6] = tensor.data_ptr(), tensor.nbytes, tensor.element_size().bit_length() - 1, *cells
        kernel = trial.bind(replace(launch, footprints=footprints.ctypes.data, worst_at=worst_at))
        self.ids: list[ProgramId] = [(x, y, z) for z, y, x in product(*map(range, launch.grid_xyz[::-1]))]

        def run_all(run: Callable[[ProgramId], str]) -> None:
            for number in range(self.n_programs)[:: -1 if backwards else 1]:
                if fault := run(self.ids[number]):
                    self.faults[number] = fault
                for uses in self.uses.values():
                    uses.note(number, is_followed=number == self.followed)
                if fault and STRAY not in fault:  # such as the time limit, which each would meet
                    return

        one_by_one(kernel.executable, run_all)
        self.outcome = trial.outcome(arguments)

    def name(self, number: int) -> str:
        """As tl.program_id gives it."""
        id_ = self.ids[number][: len(self.grid)]
        return str(id_[0] if len(id_) == 1 else id_)

    def are_last(self, numbers: set[int]) -> bool:
        """Whether all these programs have the last block along an axis that has several."""
        ends = [(axis, size - 1) for axis, size in enumerate(self.grid) if size > 1]
        return all(any(self.ids[n][axis] == end for axis, end in ends) for n in numbers)
