"""The actions that ask something of the engine, or go to a prediction. `keys.py` binds them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from textual.screen import Screen

from streamscope.common.paths import shorten_own_paths
from streamscope.common.switches import EngineSwitches, Switches, SwitchValue
from streamscope.common.traffic import TRAFFIC
from streamscope.visualizer.background import Background
from streamscope.visualizer.input.dialogs import Menu, Question, SwitchBoard
from streamscope.visualizer.input.navigation import Navigation
from streamscope.visualizer.live import Live, LiveScript, LiveServer
from streamscope.visualizer.other_cards import card_after, on_card, take_place
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.terminal_app import TerminalApp


class EngineControls(Navigation, TerminalApp[ValueError | None]):
    live: Live | LiveScript | None
    background: Background
    _prediction: tuple[Scene, str, Future[Scene]] | None = None  # under way: of what, and for which card
    _has_pressed_g = False  # or else the card was named in the command

    def action_next_card(self) -> None:
        scene = self.scene
        if self.live and not (scene.measured or scene.playback.is_paused or scene.has_ended):
            scene.notice = "To see this run as predicted for a GPU, first pause it with space."
        elif scene.recording.steps:
            self._has_pressed_g = True
            scene.wanted_card = card_after(scene.wanted_card or scene.recording.predicted_for)
            if not scene.wanted_card:
                self._go_to(on_card(scene, None))

    def predict(self) -> bool:
        """On each tick, a step towards the wanted card. Returns whether a prediction is being made."""
        scene, card = self.scene, self.scene.wanted_card
        if self._prediction and self._prediction[2].done():
            (source, made_for, job), self._prediction = self._prediction, None
            if source is scene and made_for == card:
                scene.wanted_card = None
                try:
                    self._go_to(job.result())
                except ValueError as refusal:
                    scene.notice = f"There is {refusal}"
                    if not (self.live or self._has_pressed_g):
                        self.exit(refusal)
        elif card and not (self._prediction or scene.loading):
            # Our engine soon holds. A script or a server never does, so g takes it as far as it has come.
            is_cut = isinstance(self.live, LiveScript | LiveServer) and self._has_pressed_g
            if is_cut or not (self.live and self.live.is_working):
                self._prediction = scene, card, self.background.start(partial(on_card, scene, card))
        return bool(self._prediction)

    def _go_to(self, scene: Scene) -> None:
        for new, old in [(scene, self.scene), (scene.other, self.scene.other)]:
            if new and old and new is not old:
                take_place(new, old)
        if self.live and scene.measured:  # or the engine would go on for a playhead that nobody sees
            scene.measured.playback.is_paused = True
        self.scene, scene.wanted_card = scene, None

    async def action_ask(self, afresh: bool = False) -> None:
        if self._running_engine():
            title = (
                "Your question"
                if self.scene.address
                else "New conversation"
                if afresh
                else "Your next message"
            )
            await self._ask_for(Question(title), partial(self._ask, afresh=afresh))

    def action_again(self) -> None:
        if live := self._running_engine():
            live.again()
            self._play_on()

    async def action_traffic(self) -> None:
        if isinstance(live := self._running_engine(), LiveServer):
            choices = {name: traffic.shows for name, traffic in TRAFFIC.items()}
            await self._ask_for(Menu("Demo traffic", choices, "send"), partial(self._send_traffic, live))
        elif live:
            self.scene.notice = "That key is for a server: streamscope serve"

    def _send_traffic(self, live: LiveServer, name: str) -> None:
        live.send_traffic(name)
        self._play_on()

    def action_stop(self) -> None:
        if live := self._running_engine():
            live.stop()

    async def action_switches(self) -> None:
        if live := self._running_engine():
            await self._ask_for(
                SwitchBoard(live.switches, live.first_switches), lambda chosen: self._switch(*chosen)
            )

    def flip(self, name: str, value: SwitchValue) -> None:
        if live := self._running_engine():
            try:
                changes: dict[str, Any] = {name: value}
                self._switch(replace(live.switches, **changes))
            except ValueError as refusal:
                self.scene.notice = str(refusal)

    async def action_save(self) -> None:
        if self.live and self.scene.recording.steps:
            suggestion = f"streamscope-{datetime.now():%Y%m%d-%H%M%S}.jsonl"
            await self._ask_for(Question("Save the recording as", suggestion), self._save)
        else:
            self.scene.notice = "There is nothing new to save."

    def _running_engine(self) -> Live | None:
        """If there is none, the screen says so. If there is, the screen goes back to what it measured."""
        recording = self.scene.recording
        if isinstance(self.live, LiveScript):
            self.scene.notice = "That key is for our own model. To stop the script, press q."
            return None
        if self.live and recording.steps and not recording.failure:
            self._go_to(on_card(self.scene, None))
            return self.live
        self.scene.notice = "The engine is not running." if self.live else "A replay has no engine to ask."
        return None

    async def _ask_for(self, dialog: Screen[Any], then: Callable[[Any], None]) -> None:
        await self.push_screen(dialog, lambda answer: None if answer is None else then(answer))

    def _ask(self, question: str, *, afresh: bool) -> None:
        if live := self._running_engine():
            live.ask(question, afresh=afresh)
            self._play_on()

    def _switch(self, switches: Switches | EngineSwitches, compares: bool = False) -> None:
        if not (live := self._running_engine()):
            return
        compares |= self.scene.page == "compare"
        if switches != live.switches:
            if not live.switch(switches):
                return
            self._play_on()
        if compares:
            self.action_page("compare")

    def _play_on(self) -> None:
        self.action_page("stream")
        self.scene.playback.is_paused = False
        self.scene.compared_step = None

    def _save(self, name: str) -> None:
        assert self.live
        try:
            if (path := Path(name.strip()).expanduser()).exists():
                raise ValueError(f"{name} exists already. Choose another name.")
            name = shorten_own_paths(name)
            if problem := self.live.engine.save(path):
                self.scene.notice = f"Saved {name}, but {problem}."
            else:
                self.scene.notice = f"Saved {name}. Play it with: streamscope replay {name}"
        except (ValueError, OSError, RuntimeError) as error:
            self.scene.notice = shorten_own_paths(f"Not saved: {error}")
