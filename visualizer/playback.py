"""The playhead: which instant of the recording is on the screen, and how fast it moves.

In slow motion each phase of a token gets a fixed share of the viewer's time. The enqueue and the copy are
a hundredth of a token or less, and at any one speed they would pass unseen.
"""

from bisect import bisect_right
from functools import lru_cache

from streamscope.tracing.moment import Moment
from streamscope.tracing.recording import NEVER, Recording
from streamscope.tracing.steps import Step, step, step_number_at

# Seconds on the screen, at the first pace.
_ENQUEUE_S, _WAIT_S, _COPY_S, _SAMPLE_S = 1.3, 2.6, 1.0, 0.9
_PACES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16, 32)

# The engine runs this many tokens at full speed, and is then held until the playhead is this near.
BURST = 8
_LEAD = 2


class Playback:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.time = 0
        self.is_paused = False
        self.is_real_time = False
        self.rate = 1.0  # recorded time per unit of the viewer's, as last played
        self._pace = _PACES.index(1)
        self._allowed = 0
        self._finished_step = lru_cache(maxsize=16)(lambda number: step(recording, number))

    def faster(self) -> None:
        self.is_real_time |= self._pace == len(_PACES) - 1
        self._pace = min(self._pace + 1, len(_PACES) - 1)

    def slower(self) -> None:
        self._pace = self._pace if self.is_real_time else max(self._pace - 1, 0)
        self.is_real_time = False

    def skip(self, n_steps: int) -> None:
        """Go to the start of a later or an earlier token."""
        if decodes := self.recording.decodes:
            number = step_number_at(self.recording, self.time) + n_steps
            self.time = decodes[max(0, number)].begin if number < len(decodes) else self._last_instant()

    @property
    def moment(self) -> Moment | None:
        if not self.recording.decodes:
            return None
        return Moment.within(self.recording, self.step(step_number_at(self.recording, self.time)), self.time)

    @property
    def is_at_end(self) -> bool:
        has_ended = self.recording.stopped or self.recording.failure
        return bool(has_ended) and (not self.recording.decodes or self.time >= self._last_instant())

    def step(self, number: int) -> Step:
        is_finished = number + 1 < len(self.recording.decodes)
        return self._finished_step(number) if is_finished else step(self.recording, number)

    def tokens_allowed(self) -> int | None:
        """How many tokens the engine should have made before it holds. At real time it is never held."""
        made = len(self.recording.tokens)
        if self.is_real_time and not self.is_paused:
            self._allowed = 0
            return None
        if self._allowed <= made and made - self.recording.n_tokens_at(self.time) <= _LEAD:
            self._allowed = made + BURST
        return self._allowed

    def advance(self, seconds: float) -> None:
        """Play for this much of the viewer's time. Holds are skipped: they are no part of the run."""
        recording = self.recording
        while recording.decodes and not self.is_paused and seconds > 0:
            number = step_number_at(recording, self.time)
            current = self.step(number)
            self.time = max(self.time, current.begin)
            if self.time >= min(current.end, recording.horizon):
                if number + 1 == len(recording.decodes):
                    return
                self.time = recording.decodes[number + 1].begin
                continue
            begin, end, screen_seconds = _phase(current, self.time, recording.horizon)
            slowed = (end - begin) / 1e9 / screen_seconds * _PACES[self._pace]
            self.rate = 1.0 if self.is_real_time else min(1.0, slowed)
            needed = (end - self.time) / 1e9 / self.rate
            self.time = end if needed <= seconds else self.time + max(1, round(seconds * self.rate * 1e9))
            seconds -= needed

    def _last_instant(self) -> int:
        return min(self.step(len(self.recording.decodes) - 1).end, self.recording.horizon)


def _phase(current: Step, time: int, horizon: int) -> tuple[int, int, float]:
    """The start and end of the phase around this time, and the seconds that it gets on the screen."""
    copy_start, copy_end = (current.copy.start, current.copy.end) if current.copy else (NEVER, NEVER)
    last = min(current.end, horizon)
    inside = (edge for edge in (current.decode.end, copy_start, copy_end) if current.begin < edge < last)
    edges = sorted({current.begin, *inside, last})
    following = bisect_right(edges, time)
    if copy_start <= time < copy_end:
        seconds = _COPY_S
    elif time < current.decode.end:
        seconds = _ENQUEUE_S
    else:
        seconds = _WAIT_S if time < copy_start else _SAMPLE_S
    return edges[following - 1], edges[following], seconds
