"""The engine's loop, two ways. Each turn is one step, and gives the requests that got a token.

The host has real work in every step: it schedules, fills the tables, launches, and turns tokens into text.
The plain loop does that while the device stands idle. The overlapping loop does it while the device works.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from streamscope.serving.request import Request
from streamscope.serving.scheduler import Batch


class Launched(Protocol):
    batch: Batch

    def wait(self) -> list[int]:
        """For this step's tokens, and not for what was queued behind it."""


Schedule = Callable[[], Batch | None]
Launch = Callable[[Batch], Launched]
Update = Callable[[Batch, list[int]], list[Request]]
Steps = Iterator[list[Request]]


def plain(schedule: Schedule, launch: Launch, update: Update) -> Steps:
    while True:
        advanced = []
        if batch := schedule():
            launched = launch(batch)
            # After this wait, the stream is empty
            # until the next launch.
            tokens = launched.wait()
            advanced = update(batch, tokens)
        yield advanced


def overlapping(schedule: Schedule, launch: Launch, update: Update) -> Steps:
    previous: Launched | None = None
    while True:
        advanced = []
        # Step n + 1, while step n runs.
        # It finds n's tokens on the device.
        batch = schedule()
        launched = launch(batch) if batch else None
        if previous:
            # After this wait, the stream
            # still has step n + 1 to run.
            tokens = previous.wait()
            advanced = update(previous.batch, tokens)
        previous = launched
        yield advanced
