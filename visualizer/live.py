"""A run that is going on: takes in the engine's records, paces it, and passes on the viewer's commands."""

from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from streamscope.analysis.long_run import LongRun
from streamscope.analysis.steps import step_number_at, step_numbers
from streamscope.common.defaults import BURST
from streamscope.common.switches import EngineSwitches, Switches
from streamscope.tracing import records
from streamscope.tracing.records import Record
from streamscope.visualizer.playback import REAL_TIME
from streamscope.visualizer.scene import Scene

_LEAD = 2  # the next burst begins when the playback is only this many tokens behind
_LEAD_TO_COMPARE = 64  # that page has no playhead, and shows the text as far as it is made
_LONGEST_FREEZE_S = 0.6
_LONGEST_READ_S = 0.05
LARGEST_RECORDING = 1_000_000  # about 2,100 tokens of the default model: its whole default context
_SWITCHED = "Switched. Press 4 to compare this with the run before."


class Process(Protocol):
    """A script's process or the engine's, as `cli/child_process.py` offers it."""

    has_ended: bool

    def poll(self, patience_s: float = 0, *, only_if_held: bool = False) -> list[Record]:
        """What has arrived. By default it never waits."""

    @property
    def problem(self) -> str | None:
        """Why not all of the run is being kept."""

    def save(self, path: Path) -> str | None:
        """Write all that has arrived. Returns what is wrong with the file, if anything."""


class Engine(Process, Protocol):
    """The engine also takes the commands of `cli/live/protocol.py`."""

    def allow(self, n_tokens: int | None) -> None: ...

    def switch(self, switches: Switches | EngineSwitches) -> None: ...

    def send_traffic(self, name: str | None) -> None: ...

    def ask(self, question: str, *, afresh: bool) -> None: ...

    def stop(self) -> None: ...


class Live:
    """Keeps the engine a little ahead of the playhead."""

    def __init__(self, engine: Engine, scene: Scene, switches: Switches | EngineSwitches) -> None:
        self.engine, self.switches, self.first_switches = engine, switches, switches
        self._scene, self._recording = scene, scene.recording
        self._allowed: int | None = 0
        self._n_made = 0
        self._last_poll = monotonic()
        self._jump_after: type | None = None  # the playhead goes to the first step after such a record
        self._is_jump_due = self._is_switching = False
        self._is_answering = True
        self._problem: str | None = None  # the last that was shown

    @property
    def is_working(self) -> bool:
        recording = self._recording
        if recording.info is None or recording.failure or not self._is_answering:
            return False
        return self._allowed is None or self._n_made < self._allowed

    def receive(self) -> bool:
        """False during a short burst, when even reading its records would take a core from the engine."""
        is_in_burst = self.is_working and self._allowed is not None
        is_spared = is_in_burst and monotonic() - self._last_poll < _LONGEST_FREEZE_S
        arrived = self.engine.poll(only_if_held=is_spared)
        if is_spared and not arrived:
            return False
        if arrived or not self.is_working:
            self._last_poll = monotonic()
        for record in arrived:
            self._recording.add(record)
            self._react(record)
        if self.engine.problem != self._problem and self._recording.steps:
            self._problem = self.engine.problem
            self._scene.notice = f"The run goes on, but {self._problem}."
        while self._recording.size > LARGEST_RECORDING and len(self._recording.steps) > 8:
            self._recording.forget_before(self._recording.steps[len(self._recording.steps) // 8].time)
        return True

    def _react(self, record: Record) -> None:
        match record:
            case records.Token():
                self._n_made += 1
            case records.Asked():
                self._is_answering = True
            case records.Stopped():
                self._is_answering = False
            case records.Status() if self._scene.awaited:
                self._scene.awaited = record.text
            case records.Failed():
                self._settle("")
            case records.Refused():
                self._settle(record.message)
                self._adopt_the_engines_switches()
            case records.StepBegan() if self._is_jump_due:
                self._settle(_SWITCHED if self._is_switching and self._scene.page != "compare" else "")
                self._scene.playback.seek(record.time)
        if type(record) is self._jump_after:
            self._jump_after, self._is_jump_due = None, True

    def _await(self, record_class: type | None, doing: str) -> None:
        self._jump_after, self._is_jump_due = record_class, False
        self._is_switching, self._scene.awaited = record_class is records.Switched, doing

    def _settle(self, notice: str) -> None:
        self._await(None, "")
        self._scene.notice = notice

    def _adopt_the_engines_switches(self) -> None:
        values: dict[str, Any] = dict(self._recording.switches[-1].switches)
        if self.switches.launch == "auto":
            values["launch"] = "auto"  # the record has eager or graph in its place
        if values.get("draft") not in (None, "none", "lookup"):
            values["draft"] = vars(self.first_switches)["draft"]  # a record has only the end of its path
        self.switches = replace(self.switches, **{name: values[name] for name in vars(self.switches)})

    def pace(self) -> bool:
        """Whether this starts a burst. At real time the engine is never held."""
        playback, recording = self._scene.playback, self._recording
        if playback.pace == REAL_TIME and not playback.is_paused:
            self._allow(None)
        elif self._allowed is None:
            self._allow(self._n_made)
        elif not self.is_working:
            lead = step_numbers(recording).stop - step_number_at(recording, playback.time)
            wanted = _LEAD_TO_COMPARE if self._scene.page == "compare" else _LEAD
            if lead <= wanted or self._jump_after or self._is_jump_due:
                self._allow(self._n_made + BURST)
                return self.is_working
        return False

    def _allow(self, n_tokens: int | None) -> None:
        if n_tokens != self._allowed:
            self._allowed, self._last_poll = n_tokens, monotonic()
            self.engine.allow(n_tokens)

    def switch(self, switches: Switches | EngineSwitches) -> bool:
        """Whether it was passed on. If the answer has ended, the engine makes it again."""
        if (
            (info := self._recording.info)
            and isinstance(switches, Switches)
            and switches.stages > info.n_layers
        ):
            reason = f"the model has only {info.n_layers} layers"
            self._scene.notice = f"{switches.stages} stages are too many: {reason}"
            return False
        self.switches = switches
        self.engine.switch(switches)
        if self._jump_after is not records.Asked:
            self._await(records.Switched, "Switching")
        return True

    def ask(self, question: str, *, afresh: bool = False) -> None:
        self.engine.ask(question, afresh=afresh)
        self._await(records.Asked, "Asking")

    def again(self) -> None:
        self.ask(self._recording.questions[-1].text, afresh=True)

    def stop(self) -> None:
        self.engine.stop()
        if self._is_switching:  # there may be no further token to go to
            self._settle("")
        self._scene.playback.seek(self._scene.playback.bounds[1])


class LiveServer(Live):
    """A server is never held, since its clients would wait. In slow motion the playhead just falls behind."""

    def __init__(self, engine: Engine, scene: Scene, switches: EngineSwitches) -> None:
        super().__init__(engine, scene, switches)
        self._allowed = None

    @property
    def is_working(self) -> bool:
        return super().is_working and not self._recording.is_held

    def pace(self) -> bool:
        return False

    def ask(self, question: str, *, afresh: bool = False) -> None:
        self.engine.ask(question, afresh=afresh)
        self._await(records.Arrived, "Asking")

    def send_traffic(self, name: str | None) -> None:
        self.engine.send_traffic(name)
        self._await(records.Arrived, "Sending")

    def again(self) -> None:
        self.send_traffic(None)


class LiveScript:
    """A script that is running. It is never held: that would change the times that it measures for itself.

    It has the members of `Live` that the app's clock uses.
    """

    def __init__(self, script: Process, scene: Scene, long_run: LongRun) -> None:
        self.engine, self._scene, self._long_run = script, scene, long_run
        self._problem: str | None = None
        self._has_begun = False

    @property
    def is_working(self) -> bool:
        return not self.engine.has_ended

    def receive(self) -> bool:
        recording, until = self._scene.recording, monotonic() + _LONGEST_READ_S
        if self.engine.has_ended:
            return True
        while monotonic() < until and (arrived := self.engine.poll()):
            self._long_run.extend(arrived)
        is_profile = recording.kind == "profile"  # a GPU's. It comes at the end, and must be whole
        while is_profile and not (recording.stops or self.engine.has_ended):
            self._long_run.extend(self.engine.poll(_LONGEST_READ_S))
        if self.engine.has_ended or is_profile:
            self._long_run.complete()
        else:
            self._long_run.update_steps()
        if not self._has_begun and any(track.starts for track in recording.tracks):
            self._has_begun = True
            self._scene.skip_start_up()
        if self.engine.problem != self._problem:
            self._problem = self.engine.problem
            self._scene.notice = f"The script goes on, but {self._problem}." if self._problem else ""
        return True

    def pace(self) -> bool:
        return False
