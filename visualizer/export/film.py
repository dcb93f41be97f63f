"""The screen with no terminal: the instants that slow motion would show, and the picture at each.

Every format is made from a `Film`. A still is a film of one frame.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from streamscope.analysis.runs import run_of
from streamscope.analysis.steps import step_number_at, step_numbers
from streamscope.visualizer.drawing.picture import Picture, stacked
from streamscope.visualizer.export.framing import Framing, Size, chosen_steps, middle_of, typical_step
from streamscope.visualizer.pages import compare, screen
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import header, story, timeline

LONGEST_FILM_S = 600
_FRAME_S = 0.1
_PAGE_S = 3.0  # for each token, on a page that has no slow motion
_TOKENS = 3
_MOVING, _SLIDE = (100, 30), (150, 40)  # a slide is about 16 by 9
_STORY_ROWS, _TWO_TIMELINES = 3, 20


class Frame(NamedTuple):
    time: int  # of the playhead
    seconds: float  # for which it stays
    step: int
    phase: str
    is_landmark: bool  # the middle of a phase: where a player's steps by phase stop


class Film:
    def __init__(self, scene: Scene, framing: Framing, *, may_move: bool) -> None:
        """It takes over the scene. A moment never moves."""
        self.scene, self._framing = scene, framing
        self.moves, self.is_timeline = may_move and not framing.at, framing.is_timeline
        scene.page = framing.page or ("compare" if scene.other else "stream")
        if scene.other and scene.page != "compare":
            raise ValueError(f"--page {scene.page} shows one recording, and two were given")
        if scene.page == "compare" and not compare.pair(scene):
            raise ValueError(f"{scene.name} holds only one run. To compare, name a second recording.")
        if scene.page == "compare" and framing.at:
            raise ValueError("a comparison has no playhead, so it cannot be at a moment")
        is_slow_motion = self.moves and scene.page in ("stream", "inspect")
        scene.playback.is_paused = scene.is_still = not is_slow_motion
        scene.is_exported = True
        self.steps = self._steps(is_slow_motion)
        self.frames = self._frames(is_slow_motion)
        self.on_progress: Callable[[float], None] = lambda share: None
        self.size = framing.size or self._usual_size()

    @property
    def seconds(self) -> float:
        return sum(frame.seconds for frame in self.frames)

    @property
    def title(self) -> str:
        names = " and ".join(each.name for each in (self.scene, self.scene.other) if each)
        if card := self.scene.recording.predicted_for:
            names += f", predicted for {card}"
        first, last, word = self.steps.start + 1, self.steps.stop, self.scene.recording.step_word
        return f"{names}, {word} {first}" if first == last else f"{names}, {word}s {first} to {last}"

    def pictures(self, size: Size | None = None) -> Iterator[Picture]:
        scene = self.scene
        for i, frame in enumerate(self.frames):
            self.on_progress(i / len(self.frames))
            scene.playback.seek(frame.time)
            if scene.page == "compare":
                self._line_up(frame.step)
            elif scene.page == "waits" and (self.moves or self._framing.tokens):
                step = scene.playback.step(frame.step)
                own = (wait for wait in scene.waits if step.begin <= wait.begin < step.end)
                scene.playback.chosen_wait = next(own, None)
            yield self._draw(*(size or self.size))

    # Which instants

    def _steps(self, is_slow_motion: bool) -> range:
        scene, numbers = self.scene, step_numbers(self.scene.recording)
        if self._framing.tokens:
            if scene.other and scene.recording.tokens and scene.other.recording.tokens:
                chosen_steps(scene.other, self._framing.tokens)  # which refuses what it lacks
            return chosen_steps(scene, self._framing.tokens)
        if scene.page == "compare" and not compare.is_of_two_steps(scene) and (both := compare.pair(scene)):
            first = both[0].numbers[compare.compared_step(scene, both)]
        elif is_slow_motion and scene.recording.tokens:
            first = numbers.start
        else:
            first = typical_step(scene)
        return range(first, min(numbers.stop, first + (_TOKENS if self.moves else 1)))

    def _frames(self, is_slow_motion: bool) -> list[Frame]:
        playback, steps = self.scene.playback, self.steps
        if not self.moves:
            if len(steps) > 1:
                self.scene.viewport.fit(playback.step(steps[0]).begin, playback.step(steps[-1]).end)
                self.scene.compared_zoom = compare.TOKENS_ACROSS / len(steps)
            return [self._at_rest(steps[0])]
        frames: list[Frame] = []
        seconds = 0.0
        for number in steps:
            for frame in self._slow_motion(number) if is_slow_motion else [self._at_rest(number)]:
                frames.append(frame)
                if (seconds := seconds + frame.seconds) > LONGEST_FILM_S:
                    raise ValueError(
                        f"{self.title} would play for over {LONGEST_FILM_S // 60} minutes, the limit. "
                        "Choose fewer with --token, or one moment with --at."
                    )
        return frames

    def _at_rest(self, number: int) -> Frame:
        playback = self.scene.playback
        is_text = self.scene.page == "text" and not self._framing.at  # a token is known at its end
        playback.seek(
            playback.step(number).end - 1 if is_text else middle_of(self.scene, number, self._framing.at)
        )
        phase = playback.stretch.phase if self._framing.at else ""
        return Frame(playback.time, _PAGE_S, number, phase, is_landmark=True)

    def _slow_motion(self, number: int) -> Iterator[Frame]:
        """As the screen plays it, but the middle of each phase always gets a frame."""
        playback = self.scene.playback
        landmarks = sorted(middle_of(self.scene, number, phase) for phase in playback.story(number).shown)
        playback.seek(playback.step(number).begin)
        while True:
            time = playback.time
            yield Frame(time, _FRAME_S, number, playback.stretch.phase, time in landmarks)
            playback.advance(_FRAME_S)
            playback.seek(min([playback.time, *(each for each in landmarks if each > time)]))
            if playback.has_caught_up or step_number_at(self.scene.recording, playback.time) != number:
                return

    def _line_up(self, number: int) -> None:
        """Both runs start as far in as this step is in its own."""
        scene = self.scene
        scene.compared_step = number - run_of(scene.playback.step(number)).numbers.start
        if (other := scene.other) and scene.recording.tokens and number in step_numbers(other.recording):
            other.playback.seek(other.playback.step(number).begin)

    # Which picture

    @property
    def _has_playhead(self) -> bool:
        return self.moves or self._framing.at is not None

    def _usual_size(self) -> Size:
        columns, rows = _MOVING if self.moves else _SLIDE
        if not self.is_timeline:
            return columns, rows
        if self.scene.page == "compare":
            return columns, _TWO_TIMELINES
        self.scene.playback.seek(self.frames[0].time)
        return columns, 1 + timeline.full_height(self.scene) + (_STORY_ROWS if self._has_playhead else 0)

    def _draw(self, width: int, height: int) -> Picture:
        scene, moment = self.scene, self.scene.playback.moment
        if not (self.is_timeline and moment):
            return screen.draw(scene, width, height, with_footer=False)
        if scene.page == "compare" and (both := compare.pair(scene)):
            above = [header.draw(scene, width)] if header.cut_short(scene) else []
            return stacked(*above, compare.draw_timelines(scene, both, width, height - len(above)))
        below = [story.draw(scene, moment, width, _STORY_ROWS)] if self._has_playhead else []
        lanes = timeline.draw(
            scene, width, height - 1 - _STORY_ROWS * len(below), with_playhead=self._has_playhead
        )
        return stacked(header.draw(scene, width), screen.marked(scene, lanes), *below)
