"""The Textual app: a clock that redraws the scene. Most keys act in `input/`."""

import gc
from collections.abc import Iterable, Iterator
from functools import partial
from time import monotonic
from typing import Any, ClassVar

from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from streamscope.analysis.files import read_recording
from streamscope.common.switches import described, flag
from streamscope.visualizer.background import Background
from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.drawing.canvas import Canvas
from streamscope.visualizer.drawing.highlighting import load_lexers
from streamscope.visualizer.drawing.picture import Picture
from streamscope.visualizer.input.controls import EngineControls
from streamscope.visualizer.input.dialogs import Help, Palette, shelf
from streamscope.visualizer.input.keys import KEYS
from streamscope.visualizer.live import Live, LiveScript
from streamscope.visualizer.pages import screen
from streamscope.visualizer.playback import REAL_TIME
from streamscope.visualizer.scene import Scene

_FRAME_S = 1 / 30
_FRAME_BESIDE_THE_ENGINE_S = 1 / 8  # on two cores, each frame slows the engine
_LONGEST_FRAME_S = 3 * _FRAME_S  # after a stall, slow motion goes on from where it was
_IDLE_S = 1 / 5
_FRAMES_BETWEEN_COLLECTIONS = 12
_NOTICE_S = 8
_BAD_INPUT = 2


class StreamscopeApp(EngineControls):
    """The screen, for a live run or a replay."""

    TITLE = "streamscope"
    CSS_PATH = "app.tcss"
    # With priority, each key acts before the next is looked at. Otherwise, of keys that arrive together,
    # those typed after enter would act on this screen, and not go into the dialog that enter opens.
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(key.keys, key.action, key.does, priority=True) for key in KEYS),
        Binding("pageup", "leaf(1)", priority=True),
        Binding("pagedown", "leaf(-1)", priority=True),
    ]

    def __init__(
        self,
        scene: Scene,
        live: Live | LiveScript | None = None,
        *,
        theme: str = "dark",
        is_ascii: bool = False,
    ) -> None:
        super().__init__(theme=theme, is_ascii=is_ascii)
        self.scene, self.live = scene, live
        self.canvas = Canvas(self._draw)
        self.background = Background()
        self._last_frame = monotonic()
        self._drawn: object = None
        self._n_frames = 0
        self._notice, self._notice_appeared = "", 0.0
        self._has_met_failure = self._is_idle = False

    def compose(self) -> ComposeResult:
        yield self.canvas

    def _draw(self, width: int, height: int) -> Picture:
        is_arriving = self.live and self.live.is_working and not self.scene.measured
        self.background.may_start = not (is_arriving or self.scene.loading)
        for scene in filter(None, [self.scene, self.scene.other, self.scene.measured]):
            scene.background = self.background
        return screen.draw(self.scene, width, height)

    def on_mount(self) -> None:
        self._clock = self.set_timer(0.001, self._tick)
        self.set_timer(1, load_lexers)
        if not (self.scene.is_live or self.scene.name):
            self.action_open()

    async def _check_bindings(self, key: str, priority: bool = False) -> bool:
        if priority and self.screen.is_modal:  # a dialog's keys are its own
            return key == "ctrl+c" and await self.run_action("quit")
        return await super()._check_bindings(key, priority)

    # The clock

    def _tick(self) -> None:
        is_predicting = self.predict()  # meanwhile the recording must stay as it is
        scene, live, began = self.scene, None if is_predicting else self.live, monotonic()
        elapsed = began - self._last_frame
        self._last_frame = began
        if scene.loading:
            self._load(scene.loading, began + _LONGEST_FRAME_S)
        if scene.can_play and (live is None or live.receive()):
            if scene.playback.pace != REAL_TIME:
                elapsed = min(elapsed, _LONGEST_FRAME_S)
            scene.playback.advance(elapsed)
            self._expire_notice(began)
            self._meet_failure()
            if not (live and live.pace()):  # a burst that has just begun gets the cores to itself
                self._draw_if_changed()

        self._is_idle = False
        if live and live.is_working:
            period = _FRAME_BESIDE_THE_ENGINE_S
        elif not (scene.loading or is_predicting) and (scene.playback.is_paused or scene.is_done):
            period, self._is_idle = _IDLE_S, True
        else:
            period = _FRAME_S
        self._clock = self.set_timer(max(0.004, period - (monotonic() - began)), self._tick)

    def _draw_if_changed(self) -> None:
        scene = self.scene
        jobs = self.background.n_done, self.live and self.live.is_working  # new ones start when it rests
        state = (id(scene), scene.playback.time, scene.recording.version, scene.notice, scene.awaited, jobs)
        if state != self._drawn:
            self._drawn = state
            self.canvas.redraw()
            self.set_timer(_FRAME_S / 2, self.between_frames)

    def between_frames(self) -> None:
        self.scene.when_idle()
        self._n_frames += 1
        # Each frame leaves garbage. Left to itself, Python would collect much of it in the middle of one.
        if self._n_frames % _FRAMES_BETWEEN_COLLECTIONS == 0 and not (self.live or self.scene.loading):
            gc.collect()

    def _load(self, loading: Iterator[float], until: float) -> None:
        try:
            for share in loading:
                self.scene.loaded = share
                if monotonic() > until:
                    break
            else:
                self.scene.loading = None
                for scene in filter(None, [self.scene, self.scene.other]):
                    scene.skip_start_up()
                gc.freeze()  # a collection that walked the whole recording would drop frames
        except ValueError as refusal:
            self.exit(refusal)
        self.canvas.redraw()

    def _expire_notice(self, now: float) -> None:
        if self.scene.notice != self._notice:
            self._notice, self._notice_appeared = self.scene.notice, now
        elif now - self._notice_appeared > _NOTICE_S:
            self.scene.notice = ""

    def _meet_failure(self) -> None:
        scene, failure = self.scene, self.scene.recording.failure
        if not (scene.is_live and failure) or self._has_met_failure:
            return
        self._has_met_failure = True
        if scene.recording.steps:
            cause = " ".join(failure.message.split())
            source = "script" if scene.is_live_script else "engine"
            scene.notice = f"The {source} has stopped, and w still saves the recording: {cause}"
        elif failure.exit_code == _BAD_INPUT or scene.is_live_script:
            self.exit()
        else:
            self.push_screen(shelf(failure.message), self._play_bundled)

    async def run_action(self, *args: Any, **kwargs: Any) -> bool:
        """Every key and click is answered at once, whatever the clock is doing."""
        self.scene.notice = ""
        try:
            is_handled = await super().run_action(*args, **kwargs)
        except Exception as error:  # a bug, but ending here would lose the conversation too
            if not self.live:
                raise
            self.scene.notice, is_handled = f"That key failed, with {error!r}. The run goes on.", True
        self.canvas.redraw()
        if self._is_idle:  # it may have something to play now
            self._clock.stop()
            self._last_frame, self._is_idle = monotonic(), False
            self._clock = self.set_timer(_FRAME_S, self._tick)
        return is_handled

    def action_command_palette(self) -> None:
        self.push_screen(Palette(id="--command-palette"))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in KEYS:
            is_possible = (
                not key.needs_engine or isinstance(self.live, Live) or (self.live and key.action == "save")
            )
            if key.action != "quit" and is_possible:  # a slip there must lose nothing
                press = partial(self.run_action, key.action)
                yield SystemCommand(key.does.capitalize(), f"Key: {key.shown}", press)
        if isinstance(self.live, Live):
            for name, switch in described(self.live.switches).items():
                for value in switch.offered:
                    flip = partial(self.flip, name, value)
                    yield SystemCommand(
                        f"Switch to {flag(name, value)}", switch.meaning, flip, discover=False
                    )

    # Looking

    def action_next_theme(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"
        self.canvas.refresh()

    def action_help(self) -> None:
        self.push_screen(Help(is_server=self.scene.recording.is_server))

    def action_open(self) -> None:
        has_failed_to_start = self.scene.recording.failure and not self.scene.recording.steps
        if self.live and not has_failed_to_start:
            self.scene.notice = "That would leave this run. To see the bundled recordings: streamscope replay"
        else:
            self.push_screen(shelf(), self._play_bundled)

    def _play_bundled(self, name: str | None) -> None:
        if name:
            recording, hides = read_recording(bundled_path(name)), self.scene.hides_verdicts
            self.scene, self.live = Scene(recording, name=name, hides_verdicts=hides), None
        elif not self.scene.recording.steps:
            self.exit()
