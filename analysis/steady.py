"""The steady steps: those that repeat, with no start-up, warm-up or saving. Verdicts are about these."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from operator import iadd
from random import Random
from statistics import median

from streamscope.analysis.breakdown import Breakdown, breakdown
from streamscope.analysis.steps import Step, all_steps
from streamscope.analysis.waits import Wait, WaitPlace
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import PROFILER_STEP
from streamscope.tracing.track import NEVER

_SLOWER = 2  # a step that takes so many times as long as another is not like it
_STALL, _RARE = 3, 1 / 20  # a step so many times as long as most is left out of means, if such steps are rare
# How many are broken down. The screen cannot wait for all those of a long run.
_FEWEST_STEPS, _MOST_STEPS, _MOST_OPERATIONS = 12, 500, 16_000
_OF_THE_HOST = (
    "calls phases waits in_decode n_waits reads n_tokens n_ops n_launches launch_time n_started delay"
)


@dataclass(frozen=True)
class Steady:
    """Steps to judge together. Each lasts until the device has done its work: see `Step.on_device`."""

    steps: list[Step]

    @cached_property
    def is_behind_set_up(self) -> bool:
        """Whether the device, long busy with earlier work, then ran these faster than the host made them."""
        on_device = sum(step.on_device.duration for step in self.steps)
        if sum(step.duration for step in self.steps) <= _SLOWER * on_device:
            return False
        blocked = sum(min(span.end, step.end) - span.begin for step in self.steps for span in step.waits)
        return sum(step.duration for step in self.steps) - blocked > _SLOWER * on_device

    def _timed(self, step: Step) -> Step:
        return step if self.is_behind_set_up else step.on_device

    @cached_property
    def duration(self) -> int:
        """The median."""
        return round(median([self._timed(step).duration for step in self.steps] or [0]))

    @property
    def busy(self) -> int:
        """The median."""
        return round(median([_busy(step.on_device) for step in self.steps] or [0]))

    @cached_property
    def _repeated_waits(self) -> list[tuple[Wait, float]]:
        """One wait of each place, and how often that place waits in a step. A long run's last steps do."""
        waits, numbers = dict[WaitPlace, Wait](), defaultdict[WaitPlace, list[int]](list)
        n_steps = n_waits = 0
        for step in reversed(self.steps):
            for wait in (Wait(step.recording, span) for span in step.waits):
                waits[place := wait.place] = wait
                numbers[place].append(step.number)
                n_waits += 1
            if (n_steps := n_steps + 1) >= _FEWEST_STEPS and n_waits > _MOST_OPERATIONS:
                break
        return [(wait, _per_step(numbers[place], n_steps)) for place, wait in waits.items()]

    @property
    def waits_per_step(self) -> dict[WaitPlace, float]:
        return {wait.place: n for wait, n in self._repeated_waits}

    @property
    def n_waits(self) -> float:
        """Of the loop's own, in a step."""
        return sum(n for wait, n in self._repeated_waits if wait.is_the_loops_own)

    @cached_property
    def usual(self) -> list[Step]:
        """Without a rare stall, such as saving a checkpoint."""
        usual = [step for step in self.steps if self._timed(step).duration <= _STALL * self.duration]
        return self.steps if len(self.steps) - len(usual) > max(1, _RARE * len(self.steps)) else usual

    @cached_property
    def typical(self) -> list[Step]:
        """Of a long run, a fixed sample of those."""
        usual = self.usual
        n_ops = len(usual[len(usual) // 2].ops) if usual else 0
        n = min(len(usual), _MOST_STEPS, max(_FEWEST_STEPS, _MOST_OPERATIONS // (n_ops + 1)))
        return sorted(Random(0).sample(usual, n), key=lambda step: step.number)

    @cached_property
    def breakdowns(self) -> list[Breakdown]:
        """Of each typical step: what the host did in it, and what the device did with that."""
        result = []
        for step in self.typical:
            whole = breakdown(timed := self._timed(step), with_calls=False)
            host = whole if timed is step else breakdown(step, with_calls=False)
            result.append(replace(whole, **{name: getattr(host, name) for name in _OF_THE_HOST.split()}))
        return result

    @cached_property
    def total(self) -> Breakdown:
        return reduce(iadd, self.breakdowns, Breakdown())


def steady(recording: Recording, time: int = NEVER) -> Steady:
    """Of the steps that have the switches of this time, or the last. A verdict on a mixture means nothing."""
    steps, switches = list(all_steps(recording)), recording.switches
    done = (step.begin for step in reversed(steps) if step.is_over and step.on_device.end != NEVER)
    chosen = switches.count_at(next(done, NEVER) if time == NEVER else time)
    return steady_of([step for step in steps if switches.count_at(step.begin) == chosen])


def steady_of(steps: list[Step]) -> Steady:
    turns = [step for step in steps if not step.is_partial] or steps
    done = [step for step in turns if step.on_device.end != NEVER]
    done = [step for step in done if step.is_over] or done
    later = done[1:] or done  # the first is a prompt, or a cold start
    later = [step for step in later if not step.n_prompt_tokens] or later
    while len(later) > 1 and not later[-1].ops:  # a loop that runs ahead has nothing to queue at its end
        later.pop()
    # Nothing marks the end of a program's last turn, so it can lack the host's work after its last launch.
    is_guessed = len(later) > 1 and not (later[-1].tokens or PROFILER_STEP.fullmatch(later[-1].name))
    if is_guessed and _SLOWER * later[-1].on_device.duration < _median_duration(later[:-1]):
        later.pop()
    half = len(later) // 2
    longest = _SLOWER * _median_duration(later[half:])
    warm = (i for i, step in enumerate(later[:half]) if step.on_device.duration <= longest)
    return Steady(later[next(warm, half) :])


def only(step: Step) -> Steady:
    """To judge one step by itself, as a prompt is."""
    return Steady([step] if step.on_device.end != NEVER else [])


def _per_step(numbers: list[int], n_steps: int) -> float:
    """From the step of each wait. One in every tenth step is 0.1, wherever the steady steps begin and end."""
    steps = sorted(set(numbers))
    if len(steps) == 1 and n_steps > 2:
        return 0  # it does not repeat
    gap, *other_gaps = {later - earlier for earlier, later in pairwise(steps)} or {n_steps}
    is_regular = not other_gaps and gap * (len(steps) + 1) >= n_steps
    return len(numbers) / (gap * len(steps) if is_regular else n_steps)


def _median_duration(steps: list[Step]) -> int:
    return round(median([step.on_device.duration for step in steps] or [0]))


def _busy(step: Step) -> int:
    """Streams can work at the same time, and that counts once."""
    total, ended = 0, step.begin
    ops = step.recording.ops_running(step.begin, step.end)
    for start, end in sorted((op.start, op.end) for op in ops if op.info.kind != "wait"):
        total += max(0, min(end, step.end) - max(start, ended))
        ended = max(ended, end)
    return total
