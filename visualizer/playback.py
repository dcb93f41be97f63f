"""The playhead: which instant of the recording is on the screen, and how fast it moves.

In slow motion each phase of a token gets some of the viewer's time however short it was. The enqueue and
the copy are a hundredth of a token or less, so at a constant speed nobody would see them.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from streamscope.analysis.moment import Moment
from streamscope.analysis.phases import Stretch, stretches, time_in_phases
from streamscope.analysis.steps import Step, step, step_number_at, step_numbers
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import Op

# Seconds on the screen at the first pace: so many for each phase, and the rest by its share of the token.
_LINGER_S = {"enqueue": 1.4, "wait": 0.4, "copy": 1.2, "sample": 1.2, "work": 0.6, "other": 1.2}
_WORTH_SHOWING = 0.1  # of a token
_SHARED_S = 2.6
_ONE_OPERATION_S = 0.6
_SERVERS_PACE = 8  # there, the story is how the batch changes from step to step

BY_OPERATION, REAL_TIME = 0.0, float("inf")
_PACES = (BY_OPERATION, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16, 32, REAL_TIME)


class Story(NamedTuple):
    """A step's phases, as the screen tells them."""

    stretches: list[Stretch]
    totals: Counter[str]
    shown: list[str]  # in order. "other" is left out if it is only the moments between the loop's calls

    def longest(self, phase: str) -> Stretch:
        return max((each for each in self.stretches if each.phase == phase), key=attrgetter("duration"))


class Playback:
    """The playhead, and the ways to move it."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.is_paused = False
        self.pace = 1.0
        self.chosen_wait: Span | None = None
        self._time = 0
        self._slow_pace = self.pace
        self._seconds_on_this_op = 0.0
        self._cached_analysis = lru_cache(maxsize=32)(self._analyse)

    @property
    def time(self) -> int:
        return self._within_bounds(self._time)  # they move when old steps are forgotten

    def seek(self, time: int) -> None:
        self._time = self._within_bounds(time)

    def _within_bounds(self, time: int) -> int:
        first, last = self.bounds
        return max(first, min(time, last))

    @property
    def bounds(self) -> tuple[int, int]:
        """The first and the last instant that can be shown."""
        if not (numbers := step_numbers(self.recording)):
            return 0, 0
        last = self.step(numbers[-1])
        return self.recording.steps[0].time, max(last.begin, last.end - last.is_over)

    @property
    def has_caught_up(self) -> bool:
        return self.time >= self.bounds[1]

    def step(self, number: int) -> Step:
        return self._analysed(number)[0]

    def story(self, number: int) -> Story:
        return self._analysed(number)[1]

    def _analysed(self, number: int) -> tuple[Step, Story]:
        # The last few steps can still change, since their operations may be queued.
        is_settled = number + 5 < step_numbers(self.recording).stop
        fresh = step(self.recording, number)  # a running script's steps move as more of its loop is seen
        return self._cached_analysis(number, (fresh.begin, fresh.end, is_settled or -self.recording.version))

    def _analyse(self, number: int, _state: object) -> tuple[Step, Story]:
        analysed = step(self.recording, number)
        totals = time_in_phases(of_step := stretches(analysed))
        shown = [phase for phase in totals if phase != "other"]
        if "other" in totals and (
            "sample" not in totals or totals["other"] >= _WORTH_SHOWING * totals.total()
        ):
            shown.append("other")
        return analysed, Story(of_step, totals, shown)

    @property
    def moment(self) -> Moment | None:
        if not self.recording.steps:
            return None
        return Moment(self.step(step_number_at(self.recording, time := self.time)), time, self.chosen_wait)

    @property
    def stretch(self) -> Stretch:
        time = self.time
        of_step = self.story(step_number_at(self.recording, time)).stretches
        return of_step[max(0, bisect_right(of_step, time, key=attrgetter("begin")) - 1)]

    # Speed

    @property
    def rate(self) -> float:
        """Recorded time for each unit of the viewer's, at the playhead."""
        if self.pace == REAL_TIME or not (moment := self.moment):
            return 1.0
        phase, story = self.stretch.phase, self.story(moment.step.number)
        time = max(1, story.totals[phase])
        seconds = (_LINGER_S[phase] if phase in story.shown else 0) + _SHARED_S * time / max(
            1, story.totals.total()
        )
        pace = (self.pace or 1) * (_SERVERS_PACE if self.recording.is_server else 1)
        return min(1.0, time / 1e9 / seconds * pace)

    def change_pace(self, by: int) -> None:
        self.pace = _PACES[max(0, min(len(_PACES) - 1, _PACES.index(self.pace) + by))]

    def toggle_real_time(self) -> None:
        if self.pace == REAL_TIME:
            self.pace, self._slow_pace = self._slow_pace, 1.0
        else:
            self.pace, self._slow_pace = REAL_TIME, self.pace

    # Moving

    def advance(self, seconds: float) -> None:
        """Play for this much of the viewer's time."""
        if self.is_paused or not self.recording.steps:
            return
        if self.pace == REAL_TIME:
            self.seek(self.time + round(seconds * 1e9))
        elif self.pace == BY_OPERATION:
            self._seconds_on_this_op += seconds
            if self._seconds_on_this_op >= _ONE_OPERATION_S:
                self._seconds_on_this_op = 0
                self.skip_operation(1)
        else:
            while seconds > 0 and not self.has_caught_up:
                time, end, rate = self.time, self.stretch.end, self.rate
                self.seek(max(time + 1, min(end, time + round(seconds * rate * 1e9))))
                seconds -= max(1, end - time) / 1e9 / rate

    def skip_token(self, by: int) -> None:
        """Playing, go to that token's start. Paused, go to the same point of it, so that two compare."""
        if not (moment := self.moment):
            return
        numbers, now = step_numbers(self.recording), moment.step
        if (number := now.number + by) not in numbers:
            self.seek(self.bounds[by > 0])
            return
        share = (moment.time - now.begin) / max(1, now.end - now.begin) if self.is_paused else 0
        then = self.step(number)
        self.seek(then.begin + int(share * (then.end - then.begin)))

    def skip_operation(self, by: int) -> None:
        """Go to the middle of the next operation to start, or of the one before the present one."""
        current, time, candidates = self.operation, self.time, []
        edge = current.start if current and time < current.end else time
        for stream, track in enumerate(self.recording.tracks):
            later = range(bisect_right(track.starts, time), len(track.starts))
            earlier = reversed(range(bisect_left(track.starts, edge)))
            for i in later if by > 0 else earlier:
                if (op := self.recording.op(stream, i)).info.kind != "wait":
                    candidates.append(op)
                    break
        chosen = min(candidates, key=lambda op: by * op.start, default=None)
        self.seek(self.middle_of(chosen) if chosen else self.bounds[by > 0])

    def middle_of(self, op: Op) -> int:
        """An instant at which `operation` is this one: nothing on another stream has started since."""
        end = op.end
        for track in self.recording.tracks:
            if (i := bisect_right(track.starts, op.start)) < len(track.starts):
                end = min(end, track.starts[i])
        return (op.start + end) // 2

    @property
    def operation(self) -> Op | None:
        """The kernel or copy that started last, or else the very first."""
        recording, time, started = self.recording, self.time, []
        for stream, track in enumerate(recording.tracks):
            n = bisect_right(track.starts, time)
            started += [op for op in recording.ops(stream, max(0, n - 3), n) if op.info.kind != "wait"]
        if started:
            return max(started, key=lambda op: op.start)
        return next((recording.op(stream, 0) for stream, t in enumerate(recording.tracks) if t.ends), None)
