"""The Textual app: a clock that redraws the scene, and an action for each key."""

import asyncio
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, ClassVar

from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter, NoColor
from textual.screen import Screen
from textual.theme import Theme

from streamscope.tracing.file import read_recording
from streamscope.tracing.records import Place
from streamscope.tracing.switches import MEANINGS, Switches, Value, flag
from streamscope.tracing.track import NEVER
from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.canvas import Canvas
from streamscope.visualizer.dialogs import SWITCH_VALUES, Help, Question, Shelf, SwitchBoard
from streamscope.visualizer.filters import AsciiOnly
from streamscope.visualizer.keys import KEYS
from streamscope.visualizer.live import Live
from streamscope.visualizer.pages import compare, screen
from streamscope.visualizer.palette import PALETTES
from streamscope.visualizer.playback import REAL_TIME
from streamscope.visualizer.scene import Scene

_FRAME_S = 1 / 30
_FRAME_BESIDE_THE_ENGINE_S = 1 / 8  # on two cores, every frame is time taken from it
_IDLE_S = 1 / 5
_NOTICE_S = 8
_BAD_INPUT = 2


class StreamscopeApp(App[None]):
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
        super().__init__()
        self.scene, self.live = scene, live
        self._own_filters: list[LineFilter] = [*[NoColor()] * self.no_color, *[AsciiOnly()] * is_ascii]
        self._canvas = Canvas(lambda width, height: screen.draw(self.scene, width, height))
        self._last_frame = monotonic()
        self._drawn: object = None
        self._notice = ("", 0.0)  # and when it appeared
        self._resumes = self._has_offered = False
        for name, colors in PALETTES.items():
            roles = {
                "primary": "brand",
                "accent": "brand",
                "foreground": "plain",
                "background": "background",
                "surface": "panel",
                "panel": "panel",
            }
            settings: dict[str, Any] = {role: colors[color] for role, color in roles.items()}
            self.register_theme(Theme(name, dark=name == "dark", **settings))
        self.theme = theme

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._own_filters]

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        with suppress(
            NotImplementedError, RuntimeError, AttributeError
        ):  # on Windows, or off the main thread
            for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(each, self.exit)
        self._clock = self.set_timer(_FRAME_S, self._tick)
        if not (self.scene.is_live or self.scene.name):
            self.action_open()

    # The clock

    def _tick(self) -> None:
        scene, playback, live = self.scene, self.scene.playback, self.live
        began = monotonic()
        elapsed, self._last_frame = began - self._last_frame, began
        if live is None or live.receive():
            playback.advance(elapsed if playback.pace == REAL_TIME else min(elapsed, 3 * _FRAME_S))
            if live:
                live.pace()
            self._follow_up(began)
            if (state := (playback.time, scene.recording.version, scene.notice, id(scene))) != self._drawn:
                self._drawn = state
                self._canvas.redraw()
        is_beside_the_engine = live and live.is_working and playback.pace == REAL_TIME
        is_idle = (playback.is_paused or scene.is_done) and not (live and live.is_working)
        period = _FRAME_BESIDE_THE_ENGINE_S if is_beside_the_engine else _IDLE_S if is_idle else _FRAME_S
        self._clock = self.set_timer(max(0.004, period - (monotonic() - began)), self._tick)

    def _follow_up(self, now: float) -> None:
        scene, failure = self.scene, self.scene.recording.failure
        if scene.notice != self._notice[0]:
            self._notice = scene.notice, now
        elif now - self._notice[1] > _NOTICE_S and not scene.notice.endswith("..."):
            scene.notice = ""
        if scene.is_live and failure and not self._has_offered:
            self._has_offered = True
            if scene.recording.steps:
                scene.notice = f"The engine has stopped, and w still saves the recording: {' '.join(failure.message.split())}"
            elif failure.exit_code == _BAD_INPUT:
                self.exit()
            else:
                self.push_screen(Shelf(failure.message), self._play_bundled)

    async def run_action(self, *args: Any, **kwargs: Any) -> bool:
        """Every key and click is answered at once, whatever the clock is doing."""
        if not self.scene.notice.endswith("..."):
            self.scene.notice = ""
        is_handled = await super().run_action(*args, **kwargs)
        self._canvas.redraw()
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

    # Playing

    def action_pause(self) -> None:
        self.scene.playback.is_paused = not self.scene.playback.is_paused
        self._resumes, self._last_frame = False, monotonic()

    def action_pace(self, by: int) -> None:
        self.scene.playback.change_pace(by)

    def action_real_time(self) -> None:
        self.scene.playback.toggle_real_time()
        self.scene.playback.is_paused, self._last_frame = False, monotonic()

    def action_token(self, by: int) -> None:
        scene = self.scene
        if scene.page == "compare" and (both := compare.pair(scene)):
            scene.compared_step = compare.compared_step(scene, both) + by
        else:
            scene.playback.skip_token(by)

    def action_operation(self, by: int) -> None:
        self.scene.playback.skip_operation(by)
        self.scene.playback.is_paused, self.scene.scroll = True, 0

    def action_back(self, by: int) -> None:
        self.action_operation(-by)

    def action_jump(self, to_end: int) -> None:
        self.scene.playback.seek(self.scene.playback.bounds[to_end])

    def action_seek(self, time: int) -> None:
        self.scene.playback.seek(time)
        self.scene.playback.is_paused = True

    # The timeline

    def action_vertical(self, by: int) -> None:
        scene = self.scene
        if scene.page == "inspect":
            scene.scroll -= 3 * by
        elif scene.page == "compare":
            scene.compared_zoom = max(1 / 64, min(1 << 14, scene.compared_zoom * 2.0**by))
        else:
            scene.viewport.zoom(2.0**by)

    def action_point(self, share: float) -> None:
        self.action_seek(self.scene.viewport.time_at(share))

    def action_zoom_at(self, by: int, share: float) -> None:
        self.action_point(share)
        self.scene.viewport.zoom(1.5**by)

    def action_pan(self, share: float) -> None:
        self.scene.viewport.pan(share)
        self.scene.playback.is_paused = True

    def action_fit_token(self) -> None:
        self.scene.viewport.fit_token()

    def action_fit_all(self) -> None:
        self.scene.viewport.fit_all()

    # Looking

    def action_page(self, page: str) -> None:
        """The other pages are stills, so playing waits for the way back."""
        playback = self.scene.playback
        if page != "stream" and not playback.is_paused:
            playback.is_paused = self._resumes = True
        elif page == "stream" and self._resumes:
            self.action_pause()
        self.scene.page = page

    def action_inspect(self, stream: int, number: int) -> None:
        op = self.scene.recording.op_before(Place(stream, number + 1))
        if op and op.end != NEVER:
            self.action_page("inspect")
            self.action_seek(self.scene.playback.middle_of(op))
            self.scene.scroll = 0

    def action_listing(self, index: int | None = None) -> None:
        self.scene.listing, self.scene.scroll = self.scene.listing + 1 if index is None else index, 0

    def action_swap(self) -> None:
        if other := self.scene.other:
            other.other, other.page, other.playback.is_paused = (
                self.scene,
                self.scene.page,
                self.scene.playback.is_paused,
            )
            self.scene = other

    def action_next_theme(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"
        self._canvas.refresh()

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

    def _running(self) -> Live | None:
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
        if self._running():
            self._ask_for(
                Question("New conversation" if afresh else "Your next message"),
                partial(self._ask, afresh=afresh),
            )

    def action_again(self) -> None:
        if self._running():
            self._ask(self.scene.recording.questions[-1].text, afresh=True)

    def _ask(self, question: str, *, afresh: bool) -> None:
        if live := self._running():
            live.ask(question, afresh=afresh)
            self._go_on()

    def action_stop(self) -> None:
        if live := self._running():
            live.stop()

    def action_switches(self) -> None:
        if live := self._running():
            self._ask_for(SwitchBoard(live.switches), self._switch)

    def _flip(self, name: str, value: Value) -> None:
        if live := self._running():
            try:
                changes: dict[str, Any] = {name: value}
                self._switch(replace(live.switches, **changes))
            except ValueError as refusal:
                self.scene.notice = str(refusal)

    def _switch(self, switches: Switches) -> None:
        if (live := self._running()) and switches != live.switches:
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
            problem = self.live.engine.save(Path(name.strip()).expanduser())
            self.scene.notice = f"Saved {name}" + (
                f", but {problem}." if problem else f". Play it with: streamscope replay {name}"
            )
        except (ValueError, OSError, RuntimeError) as error:
            self.scene.notice = f"Not saved: {error}"
