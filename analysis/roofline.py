"""The roofline: a kernel's FLOP/s is at most the peak, and at most the bandwidth times its FLOP per byte."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from streamscope.analysis.cards import CARDS
from streamscope.analysis.steps import Step
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import KernelFamily
from streamscope.tracing.track import NEVER, Op

_ALIKE = 4  # the FLOP per byte of one point's runs differ by less than this factor


class Point(NamedTuple):
    """The runs of one kernel that have about the same FLOP per byte."""

    name: str
    family: KernelFamily
    dtype: str
    is_prompt: bool
    share: float  # of the kernels' time in the prompt, or else in the other steps
    intensity: float  # FLOP per byte
    speed: float  # FLOP/s


class Roofs(NamedTuple):
    bandwidth: float  # bytes/s
    peaks: dict[str, float]  # FLOP/s, by dtype
    # Where a limit is not known, the best kernel stands in for it. The real roof is at least that high.
    knows_bandwidth: bool
    knows_peaks: bool

    def over(self, point: Point) -> float:
        return min(self.peaks[point.dtype], self.bandwidth * point.intensity)

    def is_memory_bound(self, point: Point) -> bool:
        return self.over(point) < self.peaks[point.dtype]


def points_of(prompt: list[Step], others: list[Step]) -> list[Point]:
    """The largest share comes first. A kernel with no known FLOP or bytes has no place on the chart."""
    groups = defaultdict[tuple[str, KernelFamily, str, bool], list[Op]](list)
    whole = Counter[bool]()
    for step in prompt + others:
        is_prompt, run = step in prompt, step.recording.info
        for op in step.ops:
            if op.info.kind in ("kernel", "graph") and op.start < op.end < NEVER:
                whole[is_prompt] += op.duration
                if op.flops and op.bytes:
                    name, dtype = op.info.kernel_name or op.info.title, op.info.dtype or (run and run.dtype)
                    groups[name, op.info.family, dtype or "float32", is_prompt].append(op)
    points = []
    for (name, family, dtype, is_prompt), every in groups.items():
        least, bands = min(op.flops / op.bytes for op in every), defaultdict[int, list[Op]](list)
        for op in every:
            bands[int(math.log(op.flops / op.bytes / least, _ALIKE))].append(op)
        for ops in bands.values():
            time, flops = sum(op.duration for op in ops), sum(op.flops for op in ops)
            share, intensity = time / whole[is_prompt], flops / sum(op.bytes for op in ops)
            points.append(Point(name, family, dtype, is_prompt, share, intensity, 1e9 * flops / time))
    return sorted(points, key=lambda point: -point.share)


def roofs_of(recording: Recording, points: list[Point]) -> Roofs:
    if card := CARDS.get(recording.predicted_for or ""):
        return Roofs(card.bandwidth, {each.dtype: card.peak(each.dtype) for each in points}, True, True)
    measured = recording.info and recording.info.bandwidth
    bandwidth = 1e9 * measured if measured else max(each.speed / each.intensity for each in points)
    fastest = max(each.speed for each in points)
    return Roofs(bandwidth, {each.dtype: fastest for each in points}, bool(measured), False)
