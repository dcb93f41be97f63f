"""A script that is running. It is never held: that would change the times that it measures for itself."""

from pathlib import Path
from time import monotonic
from typing import Protocol

from streamscope.analysis.long_run import LongRun
from streamscope.tracing.records import Record
from streamscope.visualizer.scene import Scene

_LONGEST_READ_S = 0.05


class Script(Protocol):
    """The script's process, as `cli/child_process.py` offers it."""

    has_ended: bool

    def poll(self, patience_s: float = 0) -> list[Record]: ...

    @property
    def problem(self) -> str | None:
        """Why not all of the run is being kept."""

    def save(self, path: Path) -> str | None:
        """Write all that has arrived. Returns what is wrong with the file, if anything."""


class LiveScript:
    """It has the members of `Live` that the app's clock uses."""

    def __init__(self, script: Script, scene: Scene, long_run: LongRun) -> None:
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
