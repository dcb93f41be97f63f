"""How much shorter a steady step would be without a wait, without any, or launched as a graph.

Each is the difference between two simulations, so it is a prediction. It is the most that can be gained:
the host may need the value that it waits for.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property, lru_cache
from itertools import accumulate
from statistics import fmean

from streamscope.analysis.host_order import Launch, WaitBegins, host_order
from streamscope.analysis.recorded_machine import as_recorded
from streamscope.analysis.simulation import HostClock, Simulation
from streamscope.analysis.steady import Steady, steady
from streamscope.analysis.waits import Wait, WaitPlace, total_time
from streamscope.common.units import duration
from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Place

TOLERANCE = 0.03
_MOST_PLACES = 10
_FEWEST_STEPS, _MOST_OPERATIONS = 4, 12_000  # of a long run, only the last steps are simulated


class Gains:
    """In ns a step. If `why_none` gives a reason, there are none."""

    def __init__(self, steady: Steady) -> None:
        n_steps = n_ops = 0
        while n_steps < len(steady.steps) and (n_steps < _FEWEST_STEPS or n_ops < _MOST_OPERATIONS):
            n_steps += 1
            n_ops += len(steady.steps[-n_steps].ops)
        self._steps = steady.steps[-n_steps:]
        # The first step only fills the queue.
        usual = {step.number for step in steady.usual}
        self._counted = [i for i, step in enumerate(self._steps) if i and step.number in usual] or [0]
        self._is_behind_set_up = steady.is_behind_set_up
        if self._steps:
            self._recording, self._begin, end = (
                self._steps[0].recording,
                self._steps[0].begin,
                self._steps[-1].end,
            )
            self._machine = as_recorded(self._recording, self._begin, end)
            self._actions = host_order(self._recording, self._begin, end)

    @cached_property
    def why_none(self) -> str:
        if not any(step.ops for step in self._steps):
            return "no step was completed with work on the device"
        if self._is_behind_set_up:
            return "the device was still on earlier work while the host went through these steps"
        end = self._steps[-1].end
        missing = sum(b - a for a, b in self._recording.unexplained_in(self._begin, end))
        if missing > TOLERANCE * (end - self._begin):
            return "the device was probably busy with work that is not in the file"
        recorded = fmean(self._steps[i].on_device.duration for i in self._counted)
        if abs(self.step - recorded) <= TOLERANCE * recorded:
            return ""
        times = f"a step takes {duration(recorded)}, but {duration(self.step)} in our simulation"
        return f"{times}, so something else held it up, such as another program"

    @cached_property
    def of_waits(self) -> dict[WaitPlace, int]:
        """For the places that block for longest."""
        places = sorted(self._waits, key=lambda place: -total_time(self._recording, self._waits[place]))
        return {each: self._gain(self.step_without({*self._waits[each]})) for each in places[:_MOST_PLACES]}

    @cached_property
    def of_all_waits(self) -> int | None:
        """It can be more than their sum, since one wait can hide behind another."""
        return None if self.why_none else self._gain(self.step_without(self.all_waits))

    @cached_property
    def of_graph(self) -> int | None:
        return None if self.why_none else self._gain(self.step_without((), self._with_graphs()))

    @cached_property
    def step(self) -> float:
        """As it was simulated with no change."""
        return self.step_without(())

    @property
    def all_waits(self) -> set[Span]:
        return {span for spans in self._waits.values() for span in spans}

    def step_without(self, waits: Collection[Span], clock: HostClock = int) -> float:
        """The mean, so that a wait in every tenth step counts. A step lasts until its work is done."""
        machine = self._machine._replace(host_clocks=[clock] * len(self._recording.threads))
        simulation, done = Simulation(self._recording, machine, self._actions, self._begin, waits), []
        for time in [self._begin, *(step.end for step in self._steps)]:
            tracks = enumerate(self._recording.tracks)
            places = (Place(n, track.first + bisect_left(track.enqueued, time)) for n, track in tracks)
            done.append(max([simulation.threads[0].time_of(time), *map(simulation.end_of, places)]))
        return fmean(done[i + 1] - done[i] for i in self._counted)

    def _gain(self, step: float) -> int:
        return max(0, round(self.step - step))

    @cached_property
    def _waits(self) -> dict[WaitPlace, list[Span]]:
        """The loop's own."""
        waits = defaultdict(list)
        for action in [] if self.why_none else self._actions:
            if (
                isinstance(action, WaitBegins)
                and (wait := Wait(self._recording, action.span)).is_the_loops_own
            ):
                waits[wait.place].append(action.span)
        return waits

    def _with_graphs(self) -> HostClock:
        """Each row of kernels is one launch. A row ends at a wait, a copy, or the end of a step or a phase."""
        phases = during(self._recording.host.phases, self._begin, self._steps[-1].end)
        cuts = [step.end for step in self._steps] + [
            time for each in phases for time in (each.begin, each.end)
        ]
        cuts = sorted(
            cuts + [each.time for each in self._actions if not isinstance(each, Launch) or each.engine]
        )
        rows = defaultdict(list)
        for action in self._actions:
            if isinstance(action, Launch) and not action.engine:
                rows[bisect_right(cuts, action.time)].append(action.returns)
        firsts, lasts = [row[0] for row in rows.values()], [max(row) for row in rows.values()]
        saved = [0, *accumulate(b - a for a, b in zip(firsts, lasts, strict=True))]

        def clock(time: int) -> int:
            n = bisect_right(firsts, time)
            return (max(time, lasts[n - 1]) if n else time) - saved[n]

        return clock


def gains(recording: Recording) -> Gains:
    """Of the steady steps with the last switches. Each figure is worked out when it is first asked for."""
    return _gains(recording, recording.version)


@lru_cache(2)  # a comparison shows two runs
def _gains(recording: Recording, version: int) -> Gains:
    return Gains(steady(recording))
