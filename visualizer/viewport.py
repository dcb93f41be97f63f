"""The stretch of time that the timeline shows. It always holds the playhead."""

from streamscope.analysis.steps import step_numbers
from streamscope.visualizer.playback import REAL_TIME, Playback

_NARROWEST_NS = 1000
_STEPS_AT_REAL_TIME = 12
_SMALLEST_PART = 25


class Viewport:
    def __init__(self, playback: Playback) -> None:
        self._playback = playback
        self._begin = 0
        self._width: float | None = None  # None fits the token, and infinity the whole run

    def window(self) -> tuple[int, int]:
        playback, moment = self._playback, self._playback.moment
        first, last = playback.bounds
        if moment is None or (self._width or 0) >= last + 1 - first:
            return first, last + 1
        if self._width is None:
            step = moment.step
            if playback.pace != REAL_TIME or playback.is_paused or (playback.has_caught_up and step.is_over):
                if playback.recording.is_server:  # a step's work runs during the next one
                    numbers = step_numbers(playback.recording)
                    around = max(numbers[0], step.number - 1), min(numbers[-1], step.number + 1)
                    return playback.step(around[0]).begin, max(playback.step(around[1]).end, moment.time + 1)
                return step.begin, max(step.end, step.begin + 1)
            # One token would be gone before it was seen.
            oldest = playback.step(max(playback.recording.first_step, step.number - _STEPS_AT_REAL_TIME))
            return oldest.begin, moment.time + 1
        width = int(self._width)
        if not self._begin <= moment.time < self._begin + width:
            tenths_behind = 1 if moment.time >= self._begin else 9  # most of the room is where it is going
            self._begin = moment.time - width * tenths_behind // 10
        self._begin = max(first, min(self._begin, last + 1 - width))
        return self._begin, self._begin + width

    @property
    def fits_token(self) -> bool:
        return self._width is None

    @property
    def fits_all(self) -> bool:
        return self._width == float("inf")

    def fit_token(self) -> None:
        self._width = None

    def fit_all(self) -> None:
        self._width = float("inf")

    def fit(self, begin: int, end: int) -> None:
        self._begin, self._width = begin, max(1, end - begin)

    def show(self, begin: int, end: int) -> None:
        """The playhead's token; or a closer look, if this stretch of it would be too small to see."""
        self.fit_token()
        first, last = self.window()
        if (end - begin) * _SMALLEST_PART < last - first:
            self._width = max(_NARROWEST_NS, 5 * (end - begin))
            self._begin = (begin + end - int(self._width)) // 2

    def zoom(self, factor: float) -> None:
        """The playhead stays where it is on the screen, or at least away from the edges."""
        (begin, end), time = self.window(), self._playback.time
        self._width = max(_NARROWEST_NS, round((end - begin) / factor))
        self._begin = time - int(self._width * max(0.1, min(0.9, (time - begin) / (end - begin))))

    def pan(self, share: float) -> None:
        begin, end = self.window()
        shift = round(share * (end - begin))
        self._begin, self._width = begin + shift, end - begin
        self._playback.seek(self._playback.time + shift)

    def time_at(self, share: float) -> int:
        begin, end = self.window()
        return begin + int(share * (end - begin))
