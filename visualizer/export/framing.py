"""What an export shows: which page, which tokens, which moment, and how large."""

from collections.abc import Sequence
from dataclasses import dataclass

from streamscope.analysis.steps import step_number_at, step_numbers
from streamscope.tracing.privacy import drop_unused_source
from streamscope.tracing.recording import Recording
from streamscope.visualizer.drawing.picture import Picture, as_predicted, stacked
from streamscope.visualizer.other_cards import on_card
from streamscope.visualizer.scene import PAGES, Scene
from streamscope.visualizer.views import findings, header, meters, timeline, wait_list

MOMENTS = ("enqueue", "wait", "copy", "sample")
SMALLEST, LARGEST = (60, 18), (300, 100)
_FEWEST_ROWS_OF_A_TIMELINE = 13
_THUMBNAIL_WIDTH = 110
_TYPICAL_TOKEN = 5  # the first ones are the prompt, and its aftermath

Size = tuple[int, int]  # columns and rows


@dataclass(frozen=True)
class Framing:
    """None leaves the choice to the format."""

    page: str | None = None
    tokens: tuple[int, int] | None = None  # the first and the last, counted from 1
    at: str | None = None
    is_timeline: bool = False
    size: Size | None = None

    def __post_init__(self) -> None:
        for name, value, allowed in [("page", self.page, PAGES), ("at", self.at, MOMENTS)]:
            if value not in (None, *allowed):
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        if self.tokens is not None and [type(each) for each in self.tokens] != [int, int]:
            raise ValueError("token must be a whole number, or the first and the last, as in (5, 6)")
        if self.tokens and self.tokens[0] > self.tokens[1]:
            raise ValueError("the range {}-{} is backwards: put the earlier token first".format(*self.tokens))
        if self.is_timeline and self.page not in (None, "stream", "compare"):
            raise ValueError(f"--timeline cannot go with --page {self.page}: choose one of them")
        least = (SMALLEST[0], _FEWEST_ROWS_OF_A_TIMELINE) if self.is_timeline else SMALLEST
        if self.size and not all(a <= n <= b for a, n, b in zip(least, self.size, LARGEST, strict=True)):
            raise ValueError(
                "the size must be from {}x{} to {}x{}, not {}x{}".format(*least, *LARGEST, *self.size)
            )


def scene_of(recordings: Sequence[Recording], names: Sequence[str], card: str | None = None) -> Scene:
    """Of one recording, or of two to compare. With a card, as predicted for that."""
    scene, *others = (Scene(each, name=name) for each, name in zip(recordings, names, strict=True))
    for each in (scene, *others):
        if not each.recording.steps:
            raise ValueError(f"{each.name} has no tokens: the run ended before the first")
        drop_unused_source(each.recording)
    scene.other = others[0] if others else None
    return on_card(scene, card)


def pause_at(scene: Scene, token: int | None) -> None:
    """In that token's longest phase. By default, in a typical token's."""
    number = typical_step(scene) if token is None else chosen_steps(scene, (token, token))[0]
    scene.playback.seek(middle_of(scene, number))
    scene.playback.is_paused = True


def chosen_steps(scene: Scene, tokens: tuple[int, int]) -> range:
    numbers = step_numbers(scene.recording)
    for token in tokens:
        if token - 1 not in numbers:
            word = scene.recording.step_word
            raise ValueError(f"there is no {word} {token}: {scene.name} has 1 to {numbers.stop}")
    return range(tokens[0] - 1, tokens[1])


def typical_step(scene: Scene) -> int:
    if not scene.recording.tokens:
        return step_number_at(scene.recording, scene.playback.time)
    return step_numbers(scene.recording)[: _TYPICAL_TOKEN + 1][-1]


def middle_of(scene: Scene, number: int, phase: str | None = None) -> int:
    """The middle of that phase of a step; by default, of the phase that took longest."""
    story = scene.playback.story(number)
    if phase and phase not in story.totals:
        raise ValueError(
            f"{scene.recording.step_word} {number + 1} has no {phase} phase: it has {', '.join(story.shown)}"
        )
    longest = story.longest(phase or story.totals.most_common(1)[0][0])
    return (longest.begin + longest.end) // 2


def thumbnail(scene: Scene, token: int | None) -> Picture:
    """One token's timeline and its figures: what a notebook shows where nothing may play."""
    pause_at(scene, token)
    width = _THUMBNAIL_WIDTH
    parts = [
        header.draw(scene, width),
        timeline.draw(scene, width, timeline.full_height(scene), with_playhead=False),
    ]
    if scene.recording.tokens:
        parts.append(meters.draw(scene, width, 6))
    else:
        n_lines = len(findings.verdict_lines(scene, width - 4) + findings.note_lines(scene, width - 4))
        parts.append(findings.draw(scene, width, n_lines + 2))
        if scene.waits and (moment := scene.playback.moment):
            parts.append(wait_list.draw(scene, moment, width, min(len(scene.waits), 5) + 2))
    return as_predicted(stacked(*parts)) if scene.recording.predicted_for else stacked(*parts)
