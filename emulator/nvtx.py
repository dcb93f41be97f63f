"""What a script says to Nsight Systems. Its named ranges go to our own timeline."""

import threading
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch

from streamscope.emulator.gpu import gpu, unsupported
from streamscope.tracing.records import PROFILER_STEP, Call

_DEEPEST_RANGE = 256
_range_ids = count(1)


class _Ranges(threading.local):
    depth = 0

    def range_push(self, msg: str) -> int:
        if self.depth < _DEEPEST_RANGE and not gpu.is_forked:
            gpu.recorder.enter(
                Call(str(msg), kind="step" if PROFILER_STEP.fullmatch(str(msg)) else "annotation")
            )
        self.depth += 1
        return self.depth - 1

    def range_pop(self) -> int:
        if not self.depth:
            return -1
        self.depth -= 1
        if self.depth < _DEEPEST_RANGE and not gpu.is_forked:
            gpu.recorder.leave()
        return self.depth

    def mark(self, msg: str) -> None:
        self.range_push(msg)
        self.range_pop()


ranges = _Ranges()
_open: dict[int, str] = {}


def range_start(msg: str) -> int:
    """Such ranges need not nest, as calls on a timeline must. So each is shown by a mark at either end."""
    _open[range_id := next(_range_ids)] = msg
    ranges.mark(f"start of {msg}")
    return range_id


def range_end(range_id: int) -> None:
    if range_id in _open:
        ranges.mark(f"end of {_open.pop(range_id)}")


class Runtime:
    """`torch.cuda.cudart()`. We record the whole run, so a profiler's start and stop are only marks."""

    cudaError = SimpleNamespace(success=0)

    def cudaProfilerStart(self) -> int:
        ranges.mark("cudaProfilerStart")
        return 0

    def cudaProfilerStop(self) -> int:
        ranges.mark("cudaProfilerStop")
        return 0

    def __getattr__(self, name: str) -> Any:
        raise unsupported(f"cudart().{name}") if name.startswith("cuda") else AttributeError(name)


NVTX = {
    **{name: getattr(ranges, name) for name in ("range_push", "range_pop", "mark")},
    "range": torch.cuda.nvtx.range,
    "range_start": range_start,
    "range_end": range_end,
}
