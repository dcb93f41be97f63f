"""All that the screen is a function of: the records, the playhead, and what the viewer has chosen."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from streamscope.tracing.recording import Recording
from streamscope.visualizer.playback import Playback
from streamscope.visualizer.viewport import Viewport

T = TypeVar("T")
PAGES = ("stream", "inspect", "profile", "compare")
_STEPS_TO_START = 16


@dataclass
class Scene:
    """The state of the screen. Keys change it, and views draw it."""

    recording: Recording
    is_live: bool = False
    name: str = ""  # of the file, in a replay
    other: "Scene | None" = None  # a second file, to compare with
    loading: Iterator[float] | None = None  # reads more of the files, and says what share is done
    loaded: float = 1.0

    page: str = PAGES[0]
    listing: int = 0  # which form of the inspected kernel
    scroll: int = 0
    compared_step: int | None = None
    compared_zoom: float = 1.0
    notice: str = ""  # until the next key, or for a few seconds
    awaited: str = ""  # what the engine is doing about the last command
    when_idle: Callable[[], None] = lambda: None  # work for a later frame, which a view has left
    _remembered: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.playback = Playback(self.recording)
        self.viewport = Viewport(self.playback)

    @property
    def is_done(self) -> bool:
        """Whether the playhead is at the end, and nothing more will come unless the viewer asks."""
        recording, stop = self.recording, self.recording.stops.latest()
        has_stopped = stop is not None and bool(recording.steps) and stop.time >= recording.steps[-1].time
        has_ended = not self.is_live or has_stopped or recording.failure is not None
        return has_ended and self.playback.has_caught_up and not self.loading

    @property
    def can_play(self) -> bool:
        """A long file plays from its start while the rest is read. Two files must both be whole."""
        return not self.loading or (not self.other and len(self.recording.steps) > _STEPS_TO_START)

    def remember(self, name: str, key: Hashable, compute: Callable[[], T]) -> T:
        """Most of a frame is the same as the last one."""
        if name not in self._remembered or self._remembered[name][0] != key:
            self._remembered[name] = key, compute()
        result: T = self._remembered[name][1]
        return result
