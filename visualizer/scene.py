"""All that the screen is a function of: the records, the playhead, and what the viewer has chosen."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from streamscope.analysis.ranking import Ranking, by_gain
from streamscope.analysis.steady import only, steady
from streamscope.analysis.steps import Step
from streamscope.analysis.verdict import verdict
from streamscope.analysis.waits import WaitsByLine, longest_first
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER
from streamscope.visualizer.background import Background
from streamscope.visualizer.playback import Playback
from streamscope.visualizer.viewport import Viewport

T = TypeVar("T")
PAGES = ("stream", "inspect", "profile", "compare", "waits", "text", "roofline")
HIDDEN = "What do you think?"  # the footer names the key that reveals it
PENDING = "Working it out..."
_TOKENS_TO_START = 16


@dataclass
class Scene:
    """The state of the screen. Keys change it, and views draw it."""

    recording: Recording
    is_live: bool = False
    is_live_script: bool = False  # which, unlike our engine, takes no commands
    address: str = ""  # where a live server listens
    name: str = ""  # of the file, in a replay
    other: "Scene | None" = None  # a second file, to compare with
    loading: Iterator[float] | None = None  # reads more of the files, and says what share is done
    loaded: float = 1.0
    measured: "Scene | None" = None  # of a prediction, the run that it was made from
    wanted_card: str | None = None  # the app goes to its prediction when that is ready
    background: Background | None = None  # an export has none, and waits for each result

    page: str = PAGES[0]
    listing: int = 0  # which form of the inspected kernel
    scroll: int = 0
    text_scroll: int = 0  # in lines, back from the newest
    hides_verdicts: bool = False  # and all else that would answer an instructor's question for the class
    is_exported: bool = False  # so it takes no keys
    is_still: bool = False  # an export with no slow motion: it has no speed, and no future to grey out
    chosen_race: int | None = None
    lanes_page: int = 0  # from 1, the timeline fills the screen with that page of its lanes
    compared_step: int | None = None
    compared_zoom: float = 1.0
    against_measured: bool = False  # a prediction is compared with that, even if there is another run
    notice: str = ""  # until the next key, or for a few seconds
    awaited: str = ""  # what the engine is doing about the last command
    when_idle: Callable[[], None] = lambda: None  # work for a later frame, which a view has left
    _remembered: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)
    _jobs: dict[str, tuple[int, Future[Any]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.playback = Playback(self.recording)
        self.viewport = Viewport(self.playback)
        self.waits_by_line = WaitsByLine(self.recording)
        self.skip_start_up()

    def skip_start_up(self) -> None:
        """A profile can begin with half a minute in which the device does nothing."""
        recording = self.recording
        if recording.steps and not (recording.tokens or recording.is_server):
            steps = [] if recording.script_files else steady(recording).steps  # a script's every line counts
            since = steps[0].on_device.begin if steps else 0
            starts = (t.starts[i] for t in recording.tracks for i in t.started_between(since, NEVER)[:1])
            self.playback.seek(min(starts, default=0))

    @property
    def has_ended(self) -> bool:
        return not self.is_live or self.recording.has_stopped or self.has_broken_off

    @property
    def is_done(self) -> bool:
        """Whether the playhead is at the end, and nothing more will come unless the viewer asks."""
        return self.has_ended and self.playback.has_caught_up and not self.loading

    @property
    def has_broken_off(self) -> bool:
        return bool(self.recording.failure or self.recording.cut_because)

    @property
    def is_running(self) -> bool:
        """Of a script."""
        return self.is_live and not (self.recording.stops or self.has_broken_off or self.measured)

    @property
    def race_verdict(self) -> str:
        """What there is to say if no race is known."""
        if self.recording.kind != "script":
            return "Races are found by: streamscope run"
        if self.is_running or self.loading:
            return "There is no race so far."
        if unchecked := self.recording.unchecked:
            return " ".join(["The check for races was incomplete.", *unchecked])
        return "No race was found."

    @property
    def can_play(self) -> bool:
        """A long file plays from its start while the rest is read. Two files, or a profile, must be whole."""
        return not self.loading or (not self.other and len(self.recording.tokens) > _TOKENS_TO_START)

    @property
    def has_text(self) -> bool:
        return self.recording.kind != "profile"

    @property
    def waits(self) -> dict[Span, int]:
        """Every wait with its rank. In a script, one wait stands for all those of its line."""
        return ranking.ranks if (ranking := self.ranking) else self._longest_waits

    @property
    def ranking(self) -> Ranking | None:
        """None until the gains are known."""
        waits = self._longest_waits
        return None if self.hides_verdicts else self.later("ranking", lambda: by_gain(self.recording, waits))

    @property
    def _longest_waits(self) -> dict[Span, int]:
        def ranked() -> dict[Span, int]:
            if self.recording.script_files:
                return {total.longest: rank for rank, total in enumerate(self.waits_by_line.update())}
            return dict(zip(longest_first(self.recording), count()))

        return self.remember("waits", self.recording.version, ranked)

    def verdict_at(self, time: int) -> str:
        """On the steady steps that have the switches of this time. It is the one that the report gives."""
        name = f"verdict {self.recording.switches.count_at(time)}"
        return self._said(name, lambda: verdict(steady(self.recording, time)).sentence)

    def verdict_on(self, step: Step) -> str:
        """A prompt is unlike the steady steps, so it has a verdict of its own."""
        return self.verdict_on_only(step) if step.n_prompt_tokens else self.verdict_at(step.begin)

    def verdict_on_only(self, step: Step) -> str:
        name = f"step {step.number + 1}"
        return self._said(name, lambda: verdict(only(step), name).sentence)

    def _said(self, name: str, compute: Callable[[], str]) -> str:
        if self.hides_verdicts:
            return HIDDEN
        if self.is_live_script and self.is_running:
            return "What limits it is said when the script has ended."
        return self.later(name, compute) or PENDING

    def later(self, name: str, compute: Callable[[], T]) -> T | None:
        """The result for the recording as it is now, or None while that is being worked out."""
        if not self.background:
            return self.remember(name, self.recording.version, compute)
        version, job = self._jobs.get(name, (None, None))
        if job and version == self.recording.version:
            return job.result() if job.done() else None
        if self.background.may_start:
            self._jobs[name] = self.recording.version, self.background.start(compute)
        return None

    def remember(self, name: str, key: Hashable, compute: Callable[[], T]) -> T:
        """Most of a frame is the same as the last one."""
        key = key, self.hides_verdicts, self.background and self.background.n_done
        if name not in self._remembered or self._remembered[name][0] != key:
            self._remembered[name] = key, compute()
        result: T = self._remembered[name][1]
        return result
