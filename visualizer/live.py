"""A run that is going on: takes in the engine's records, paces it, and passes on the viewer's wishes."""

from pathlib import Path
from time import monotonic
from typing import Protocol

from streamscope.tracing import records
from streamscope.tracing.records import Record
from streamscope.tracing.steps import step_number_at, step_numbers
from streamscope.tracing.switches import Switches
from streamscope.visualizer.playback import REAL_TIME
from streamscope.visualizer.scene import Scene

# The engine runs this many tokens at full speed, and is then held until the playhead is this near.
BURST = 8
_LEAD = 2
_LONGEST_FREEZE_S = 0.6
LARGEST_RECORDING = 3_000_000  # about 6,500 tokens of the default model, in 130 MB


class Engine(Protocol):
    def poll(self, *, only_if_held: bool = False) -> list[Record]:
        """What has arrived. Never waits."""

    def send(self, **wishes: object) -> None:
        """`allow` tokens in all (None for any number), `switch`, `stop`, `forget`, `ask`."""

    def save(self, path: Path) -> str | None:
        """Write all that has arrived. Returns what is amiss with the file, if anything."""


class Live:
    def __init__(self, engine: Engine, scene: Scene, switches: Switches) -> None:
        self.engine, self.switches = engine, switches
        self._scene, self._recording = scene, scene.recording
        self._accepted = switches
        self._allowed: int | None = 0
        self._n_made = 0
        self._last_poll = monotonic()
        self._jump_after: type | None = None  # the playhead goes to the first step after such a record
        self._is_jump_due = False
        self._is_answering = True

    @property
    def is_working(self) -> bool:
        recording = self._recording
        if recording.info is None or recording.failure or not self._is_answering:
            return False
        return self._allowed is None or self._n_made < self._allowed

    @property
    def is_in_burst(self) -> bool:
        return self.is_working and self._allowed is not None

    def receive(self) -> bool:
        """False during a short burst, when even reading its records would take a core from the engine."""
        is_spared = self.is_in_burst and monotonic() - self._last_poll < _LONGEST_FREEZE_S
        arrived = self.engine.poll(only_if_held=is_spared)
        if is_spared and not arrived:
            return False
        self._last_poll = monotonic() if arrived or not self.is_working else self._last_poll
        for record in arrived:
            self._recording.add(record)
            self._react(record)
        while self._recording.size > LARGEST_RECORDING and len(self._recording.steps) > 8:
            self._recording.forget(len(self._recording.steps) // 8)
        return True

    def _react(self, record: Record) -> None:
        match record:
            case records.Token():
                self._n_made += 1
            case records.Asked() | records.Stopped():
                self._is_answering = isinstance(record, records.Asked)
            case records.Switched():
                self._accepted = self.switches
            case records.Status() if self._scene.notice.endswith("..."):
                self._scene.notice = f"{record.text}..."
            case records.Refused():
                self.switches, self._jump_after = self._accepted, None
                self._scene.notice = record.message
            case records.StepBegan() if self._is_jump_due:
                self._is_jump_due, self._scene.notice = False, ""
                self._scene.playback.seek(record.time)
        if type(record) is self._jump_after:
            self._jump_after, self._is_jump_due = None, True

    def pace(self) -> None:
        """At real time the engine is never held."""
        playback, recording = self._scene.playback, self._recording
        if playback.pace == REAL_TIME and not playback.is_paused:
            self._allow(None)
        elif self._allowed is None:
            self._allow(self._n_made)
        elif not self.is_working:
            lead = step_numbers(recording).stop - step_number_at(recording, playback.time)
            if lead <= _LEAD or self._jump_after or self._is_jump_due:
                self._allow(self._n_made + BURST)

    def _allow(self, n_tokens: int | None) -> None:
        if n_tokens != self._allowed:
            self._allowed, self._last_poll = n_tokens, monotonic()
            self.engine.send(allow=n_tokens)

    def switch(self, switches: Switches) -> None:
        self.switches = switches
        self.engine.send(switch=vars(switches))
        if self._is_answering:
            self._jump_after, self._scene.notice = records.Switched, "Switching..."
        else:
            self._scene.notice = "Switched. Press g to run the prompt again, or enter to go on chatting."

    def ask(self, question: str, *, afresh: bool = False) -> None:
        self.engine.send(stop=True, forget=afresh, ask=question)
        self._jump_after, self._scene.notice = records.Asked, "Asking..."

    def stop(self) -> None:
        self.engine.send(stop=True)
        self._scene.playback.seek(self._scene.playback.bounds[1])
