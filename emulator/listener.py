"""How other code follows what a script asks of the device. The puzzles' checker is such a listener."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from streamscope.emulator.queues import Mark, Work
from streamscope.tracing.records import CallKind, Race


class Listener(Protocol):
    def on_launch(self, name: str, works: Sequence[Work], time: int) -> None:
        """They have just been queued on the current stream, or added to the graph that it is capturing."""

    def around_wait(
        self, name: str, marks: Sequence[Mark], kind: CallKind, operator: str
    ) -> AbstractContextManager[None]:
        """The host waits for the marks inside this context."""

    def on_unrecorded_event(self) -> None:
        """The script waits for an event that it never recorded, or queries one. CUDA ignores that."""

    def on_race(self, race: Race) -> None: ...

    # The answers to these two would depend on timing, so the listener gives them.

    def is_reached(self, mark: Mark) -> bool: ...

    def elapsed_ms(self, start: Mark, end: Mark, measured_ms: float) -> float: ...
