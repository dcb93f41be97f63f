"""`run --steps`: ends a script where a turn of its loop begins, and so never while it writes a checkpoint.

Only the records show for sure what a step is. So we watch for a launch that keeps coming back, and there ask
the process that reads them. The script stands still meanwhile, so it ends at the same step on every machine.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from streamscope.emulator.gpu import gpu
from streamscope.emulator.import_hooks import before
from streamscope.emulator.queues import Work
from streamscope.tracing.script_lines import loops_around

_PASSES = ("forward", "backward")  # a loop inside one of these is over layers, and not over steps
_MORE_THAN_LAYERS = 300  # turns. Any other loop that may be over layers or weights must run for so many
_MOST_PASSES_IN_A_STEP = 1000  # after so many, we stop waiting for the optimizer

Stack = tuple[tuple[CodeType, int], ...]  # each function, and its line


class StepLimit:
    def __init__(self, n_steps: int, count_missing: Callable[[], int]) -> None:
        self._n_steps, self._count_missing = n_steps, count_missing
        self._n_turns = n_steps + 1  # until the next question. The first turn is not steady
        self._likely, self._doubtful = Counter[Stack](), Counter[Stack]()  # as the beginning of a step
        self._loops_that_launch: set[object] = set()  # in their own body, and not only in an inner loop
        self._pass: FrameType | None = None
        self._n_launches = self._next_question = 0
        self._has_multiplied = self._trains = False
        self._n_updates = self._n_passes = 0  # the optimizer's steps, and the passes since the last

    def install(self) -> None:
        def launch(name: str, prepare: Callable[[], Sequence[Work]], *rest: Any) -> None:
            plain(name, lambda: self._before_launch(prepare()), *rest)

        plain = gpu.launch
        vars(gpu).update(launch=launch)
        before(torch.optim.Optimizer, "__init__", lambda *_, **__: setattr(self, "_trains", True))
        register_optimizer_step_post_hook(self._after_update)

    def _after_update(self, *_: object) -> None:
        self._trains = not gpu.captures  # a graph's replay does not call the optimizer
        self._n_updates, self._n_passes = self._n_updates + 1, 0

    def _before_launch(self, works: Sequence[Work]) -> Sequence[Work]:
        if not any(work.info.kind == "kernel" for work in works) or gpu.captures:
            return works
        self._n_launches += 1
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
        depth = next((i for i, frame in enumerate(frames) if frame.f_code.co_name in _PASSES), None)
        earlier, self._pass = self._pass, None if depth is None else frames[depth]
        stack = tuple((frame.f_code, frame.f_lineno) for frame in frames[:depth])
        del frames  # it holds this frame, and a cycle would keep the script's tensors alive
        loops = [loop for place in stack for loop in loops_around(*place)]
        self._loops_that_launch.update(loops[-1:])
        self._has_multiplied |= not self._pass and any(work.info.family != "small" for work in works)
        # A new pass of a model, or the outermost loop if its turns do more than fill weights.
        if self._pass is not earlier if self._pass else self._has_multiplied and len(loops) == 1:
            self._has_multiplied = False
            self._doubtful.clear()
            self._n_passes += 1
            # A script that has an optimizer may evaluate first, or add up the gradients of several passes.
            if not self._trains or self._n_passes > _MOST_PASSES_IN_A_STEP:
                self._count(self._likely, stack, self._n_turns)
            elif self._n_passes == 1 and self._n_updates > self._n_steps:
                self._ask()
        elif not self._pass and self._loops_that_launch.isdisjoint(loops[:-1]):
            self._count(self._doubtful, stack, max(self._n_turns, _MORE_THAN_LAYERS))
        return works

    def _count(self, counts: Counter[Stack], stack: Stack, n_turns: int) -> None:
        counts[stack] += 1
        if counts[stack] > n_turns:
            counts.clear()
            counts[stack] = 1
            if counts is self._likely or self._n_updates or not self._trains:
                self._ask()

    def _ask(self) -> None:
        if self._n_launches >= self._next_question:
            gpu.recorder.flush()
            if not (n_missing := self._count_missing()):
                raise SystemExit  # so the script's `finally` blocks and exit handlers run
            self._n_turns = n_missing
            if n_missing > self._n_steps:  # no loop was found, and each search takes longer than the last
                self._next_question = self._n_launches * 9 // 8
