"""The Textual app: a clock that redraws the scene, and an action for each key."""

import asyncio
import gc
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, ClassVar

from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from streamscope.tracing.file import read_recording
from streamscope.tracing.switches import MEANINGS, Switches, Value, flag
from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.canvas import Canvas
from streamscope.visualizer.dialogs import SWITCH_VALUES, Help, Question, Shelf, SwitchBoard
from streamscope.visualizer.highlighting import load_lexers
from streamscope.visualizer.keys import KEYS
from streamscope.visualizer.live import Live
from streamscope.visualizer.navigation import Navigation
from streamscope.visualizer.pages import screen
from streamscope.visualizer.playback import REAL_TIME
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.themed import ThemedApp

_FRAME_S = 1 / 30
_FRAME_BESIDE_THE_ENGINE_S = 1 / 8  # on two cores, every frame is time taken from it
_IDLE_S = 1 / 5
_NOTICE_S = 8
_BAD_INPUT = 2


class StreamscopeApp(Navigation, ThemedApp[ValueError | None]):
    TITLE = "streamscope"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(key.keys, key.action, key.does, priority=key.keys == "tab") for key in KEYS),
        Binding("pageup", "vertical(8)"),
        Binding("pagedown", "vertical(-8)"),
    ]

    def __init__(
        self, scene: Scene, live: Live | None = None, *, theme: str = "dark", is_ascii: bool = False
    ) -> None:
        super().__init__(theme=theme, is_ascii=is_ascii)
        self.scene, self.live = scene, live
        self.canvas = Canvas(lambda width, height: screen.draw(self.scene, width, height))
        self._last_frame = monotonic()
        self._drawn: object = None
        self._notice = ("", 0.0)  # and when it appeared
        self._has_offered = self._is_idle = False

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        # There are no such handlers on Windows, or off the main thread.
        with suppress(NotImplementedError, RuntimeError, AttributeError):
            for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(each, self.exit)
        self._clock = self.set_timer(0.001, self._tick)
        self.set_timer(1, load_lexers)
        if not (self.scene.is_live or self.scene.name):
            self.action_open()

    # The clock

    def _tick(self) -> None:
        scene, live, began = self.scene, self.live, monotonic()
        elapsed, self._last_frame = began - self._last_frame, began
        if scene.loading:
            self._load(scene.loading, began + 3 * _FRAME_S)
        elif live is None or live.receive():
            scene.playback.advance(
                elapsed if scene.playback.pace == REAL_TIME else min(elapsed, 3 * _FRAME_S)
            )
            self._follow_up(began)
            if not (live and live.pace()):  # a burst that has just begun gets the cores to itself
                self._draw_if_changed()
        is_working = bool(live and live.is_working)
        self._is_idle = (scene.playback.is_paused or scene.is_done) and not (scene.loading or is_working)
        period = _FRAME_BESIDE_THE_ENGINE_S if is_working else _IDLE_S if self._is_idle else _FRAME_S
        self._clock = self.set_timer(max(0.004, period - (monotonic() - began)), self._tick)

    def _draw_if_changed(self) -> None:
        scene = self.scene
        state = (id(scene), scene.playback.time, scene.recording.version, scene.notice)
        if state != self._drawn:
            self._drawn = state
            self.canvas.redraw()
            self.set_timer(_FRAME_S / 2, scene.when_idle)

    def _load(self, loading: Iterator[float], until: float) -> None:
        try:
            for self.scene.loaded in loading:
                if monotonic() > until:
                    break
            else:
                self.scene.loading = None
                gc.freeze()  # a collection that walked the whole recording would drop frames
        except ValueError as refusal:
            self.exit(refusal)
        self.canvas.redraw()

    def _follow_up(self, now: float) -> None:
        scene, failure = self.scene, self.scene.recording.failure
        if scene.notice != self._notice[0]:
            self._notice = scene.notice, now
        elif now - self._notice[1] > _NOTICE_S:
            scene.notice = ""
        if scene.is_live and failure and not self._has_offered:
            self._has_offered = True
            if scene.recording.steps:
                scene.notice = (
                    "The engine has stopped, and w still saves the recording: "
                    f"{' '.join(failure.message.split())}"
                )
            elif failure.exit_code == _BAD_INPUT:
                self.exit()
            else:
                self.push_screen(Shelf(failure.message), self._play_bundled)

    async def run_action(self, *args: Any, **kwargs: Any) -> bool:
        """Every key and click is answered at once, whatever the clock is doing."""
        self.scene.notice = ""
        is_handled = await super().run_action(*args, **kwargs)
        self.canvas.redraw()
        if self._is_idle:  # it may have something to play now
            self._clock.stop()
            self._last_frame, self._is_idle = monotonic(), False
            self._clock = self.set_timer(_FRAME_S, self._tick)
        return is_handled

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in KEYS:
            if self.live or not key.needs_engine:
                yield SystemCommand(
                    key.does.capitalize(), f"Key: {key.shown}", partial(self.run_action, key.action)
                )
        for name, values in SWITCH_VALUES.items() if self.live else ():
            for value in values:
                yield SystemCommand(
                    f"Switch to {flag(name, value)}", MEANINGS[name], partial(self._flip, name, value), False
                )

    # Looking

    def action_next_theme(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"
        self.canvas.refresh()

    def action_help(self) -> None:
        self.push_screen(Help())

    def action_open(self) -> None:
        if self.live and not (self.scene.recording.failure and not self.scene.recording.steps):
            self.scene.notice = "That would leave this run. To see the bundled recordings: streamscope replay"
        else:
            self.push_screen(Shelf(), self._play_bundled)

    def _play_bundled(self, name: str | None) -> None:
        if name:
            self.scene, self.live = Scene(read_recording(bundled_path(name)), name=name), None
        elif not self.scene.recording.steps:
            self.exit()

    # The engine

    def _engine(self) -> Live | None:
        recording = self.scene.recording
        if self.live and recording.steps and not recording.failure:
            return self.live
        self.scene.notice = (
            "A replay has no engine to ask." if not self.live else "The engine is not running."
        )
        return None

    def _ask_for(self, dialog: Screen[Any], then: Callable[[Any], None]) -> None:
        self.push_screen(dialog, lambda answer: None if answer is None else then(answer))

    def _go_on(self) -> None:
        self.action_page("stream")
        self.scene.playback.is_paused, self.scene.compared_step = False, None

    def action_ask(self, afresh: bool = False) -> None:
        if self._engine():
            self._ask_for(
                Question("New conversation" if afresh else "Your next message"),
                partial(self._ask, afresh=afresh),
            )

    def action_again(self) -> None:
        if self._engine():
            self._ask(self.scene.recording.questions[-1].text, afresh=True)

    def _ask(self, question: str, *, afresh: bool) -> None:
        if live := self._engine():
            live.ask(question, afresh=afresh)
            self._go_on()

    def action_stop(self) -> None:
        if live := self._engine():
            live.stop()

    def action_switches(self) -> None:
        if live := self._engine():
            self._ask_for(SwitchBoard(live.switches), self._switch)

    def _flip(self, name: str, value: Value) -> None:
        if live := self._engine():
            try:
                changes: dict[str, Any] = {name: value}
                self._switch(replace(live.switches, **changes))
            except ValueError as refusal:
                self.scene.notice = str(refusal)

    def _switch(self, switches: Switches) -> None:
        if (live := self._engine()) and switches != live.switches:
            live.switch(switches)
            self._go_on()

    def action_save(self) -> None:
        if self.live and self.scene.recording.steps:
            self._ask_for(
                Question("Save the recording as", f"streamscope-{datetime.now():%Y%m%d-%H%M%S}.jsonl"),
                self._save,
            )
        else:
            self.scene.notice = "There is nothing new to save."

    def _save(self, name: str) -> None:
        assert self.live
        try:
            if (path := Path(name.strip()).expanduser()).exists():
                raise ValueError(f"{name} exists already. Choose another name.")
            problem = self.live.engine.save(path)
            self.scene.notice = f"Saved {name}" + (
                f", but {problem}." if problem else f". Play it with: streamscope replay {name}"
            )
        except (ValueError, OSError, RuntimeError) as error:
            self.scene.notice = f"Not saved: {error}"
