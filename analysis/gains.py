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

from streamscope.analysis.host_order import Action, Launch, WaitBegins, host_order
from streamscope.analysis.recorded_machine import as_recorded
from streamscope.analysis.simulation import HostClock, Machine, Simulation
from streamscope.analysis.steady import Steady, steady
from streamscope.analysis.steps import Step
from streamscope.analysis.waits import Wait, WaitPlace, total_time
from streamscope.common.units import duration, rough_duration
from streamscope.tracing.host_thread import HostThread, Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import SLEEP, Place
from streamscope.tracing.track import NEVER

TOLERANCE, _LEAST_GAIN = 0.03, 0.002  # of a step
_MOST_PLACES = 10
_FEWEST_STEPS, _MOST_OPERATIONS = 4, 12_000  # of a long run, only the last steps are simulated


class Gains:
    """In ns a step. If `why_none` gives a reason, there are none. `host_factor` makes the host slower."""

    def __init__(self, steady: Steady, host_factor: float = 1) -> None:
        self._steady, self._host_factor = steady, host_factor

    @cached_property
    def why_none(self) -> str:
        if not any(step.ops for step in self._steps):
            return "no step was completed with work on the device"
        if self._steady.is_behind_set_up:
            return "the device was still on earlier work while the host went through these steps"
        begin, end = self._steps[0].begin, self._steps[-1].end
        missing = sum(b - a for a, b in self._recording.unexplained_in(begin, end))
        if missing > TOLERANCE * (end - begin):
            return "the device was probably busy with work that is not in the file"
        recorded = fmean(self._steps[i].on_device.duration for i in self._counted)
        if self._host_factor != 1 or abs(self.step - recorded) <= TOLERANCE * recorded:
            return ""
        times = f"a step takes {duration(recorded)}, but {duration(self.step)} in our simulation"
        return f"{times}, so something else held it up, such as another program"

    @cached_property
    def of_waits(self) -> dict[WaitPlace, int]:
        """For the places that block for longest."""
        places = sorted(self._waits, key=lambda place: -total_time(self._recording, self._waits[place]))
        return {each: self._gain(self.step_without({*self._waits[each]})) for each in places[:_MOST_PLACES]}

    def blocked(self, place: WaitPlace) -> int:
        """How long it blocks in a step, as recorded. That is what a profiler shows, and it is no gain."""
        own = {*self._waits[place]}
        spans = [span for i in self._counted for span in self._steps[i].waits if span in own]
        return total_time(self._recording, spans) // len(self._counted)

    @cached_property
    def of_all_waits(self) -> int | None:
        """It can be more than their sum, since one wait can hide behind another."""
        waits = {span for spans in self._waits.values() for span in spans}
        return None if self.why_none else self._gain(self.step_without(waits))

    @cached_property
    def of_graph(self) -> int | None:
        return None if self.why_none else self._gain(self.step_without((), self._with_graphs()))

    @cached_property
    def step(self) -> float:
        """As it was simulated with no change."""
        return self.step_without(())

    def step_without(self, waits: Collection[Span], clock: HostClock = int) -> float:
        """The mean, so that a wait in every tenth step counts. A step lasts until its work is done."""
        machine = self._machine._replace(
            host_clocks=[self._scaled(clock, n) for n in self._recording.threads]
        )
        simulation = Simulation(self._recording, machine, self._actions, self._steps[0].begin, waits)

        def done(time: int) -> int:
            tracks = enumerate(self._recording.tracks)
            places = (Place(n, track.first + bisect_left(track.enqueued, time)) for n, track in tracks)
            return max([simulation.threads[0].time_of(time), *map(simulation.end_of, places)])

        # Steps with a prompt may lie between the steady ones.
        return fmean(done(self._steps[i].end) - done(self._steps[i].begin) for i in self._counted)

    def _scaled(self, clock: HostClock, thread: HostThread) -> HostClock:
        """A slower host sleeps for just as long."""
        if (factor := self._host_factor) == 1:
            return clock
        awake = _clock_without([(span.begin, span.end) for span in self._sleeps(thread)])
        return lambda time: round(factor * clock(time) + (1 - factor) * (time - awake(time)))

    def _sleeps(self, thread: HostThread) -> list[Span]:
        return [s for s in thread.spans_begun(self._steps[0].begin, self._steps[-1].end) if s.name == SLEEP]

    def _gain(self, step: float) -> int:
        return round(self.step - step) if self.step - step > _LEAST_GAIN * self.step else 0

    @cached_property
    def _steps(self) -> list[Step]:
        steps, n_steps, n_ops = self._steady.steps, 0, 0
        while n_steps < len(steps) and (n_steps < _FEWEST_STEPS or n_ops < _MOST_OPERATIONS):
            n_steps += 1
            n_ops += len(steps[-n_steps].ops)
        return steps[-n_steps:]

    @cached_property
    def _counted(self) -> list[int]:
        """As indices. The first step only fills the queue."""
        usual = {step.number for step in self._steady.usual}
        return [i for i, step in enumerate(self._steps) if i and step.number in usual] or [0]

    @cached_property
    def _recording(self) -> Recording:
        return self._steps[0].recording

    @cached_property
    def _machine(self) -> Machine:
        return as_recorded(self._recording, self._steps[0].begin, self._steps[-1].end)

    @cached_property
    def _actions(self) -> list[Action]:
        return host_order(self._recording, self._steps[0].begin, self._steps[-1].end)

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
        """Each row of kernels is one launch. A wait, a copy, a sleep, or a new step or phase ends a row."""
        phases = during(self._recording.host.phases, self._steps[0].begin, self._steps[-1].end)
        cuts = [step.end for step in self._steps] + [time for s in phases for time in (s.begin, s.end)]
        cuts += [span.begin for thread in self._recording.threads for span in self._sleeps(thread)]
        cuts += [each.time for each in self._actions if not isinstance(each, Launch) or each.engine]
        cuts.sort()
        rows = defaultdict(list)
        for action in self._actions:
            if isinstance(action, Launch) and not action.engine:
                rows[bisect_right(cuts, action.time)].append(action.returns)
        return _clock_without([(row[0], max(row)) for row in rows.values()])


def _clock_without(stretches: list[tuple[int, int]]) -> HostClock:
    """It stands still in each of them."""
    begins, saved = (
        [begin for begin, _ in stretches],
        [0, *accumulate(end - begin for begin, end in stretches)],
    )

    def clock(time: int) -> int:
        n = bisect_right(begins, time)
        return (max(time, stretches[n - 1][1]) if n else time) - saved[n]

    return clock


def gains(recording: Recording, time: int = NEVER) -> Gains:
    """Of the steady steps that have the switches of this time, or the last."""
    return gains_of(steady(recording, time))


def gains_of(steady: Steady) -> Gains:
    """Each figure is worked out when it is first asked for, and then kept."""
    return _gains_of(tuple(steady.steps))


@lru_cache(4)
def _gains_of(steps: tuple[Step, ...]) -> Gains:
    return Gains(Steady(list(steps)))


def shorter_by(gain: int) -> str:
    return f"at most {rough_duration(gain)} shorter" if gain else "no shorter"
