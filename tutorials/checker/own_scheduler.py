"""Puts a learner's scheduler into the real engine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from streamscope.common.paths import short_path
from streamscope.common.switches import EngineSwitches
from streamscope.serving.scheduler import Batch, Scheduler
from streamscope.tutorials.checker.learners_file import blaming, import_file
from streamscope.tutorials.checker.simulated_server import MakeScheduler, check_shape
from streamscope.tutorials.checker.verdict import WrongAnswerError, require


def learners_scheduler(file: str) -> MakeScheduler:
    """A mistake of its own ends the server with a message, before any kernel can act on it."""
    if not callable(make := getattr(import_file(file), "make_scheduler", None)):
        raise ValueError(
            f"{short_path(file)} must define make_scheduler: see streamscope learn your_scheduler"
        )

    def blamed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                with blaming(Path(file).absolute()):
                    return function(*arguments)
            except (ValueError, WrongAnswerError) as error:  # a ValueError would count as the client's fault
                raise RuntimeError(f"the scheduler in {short_path(file)} failed: {error}") from None

        return call

    def make_checked(switches: EngineSwitches) -> Scheduler:
        scheduler: Scheduler = make(switches)
        schedule = scheduler.schedule

        def checked() -> Batch | None:
            if (batch := schedule()) is not None:
                check_shape(batch, switches)
            require(batch or scheduler.queued or not scheduler.has_work, "Requests wait, and nothing runs.")
            return batch

        others = {name: blamed(getattr(scheduler, name)) for name in ("add", "update", "finish")}
        vars(scheduler).update(others, schedule=blamed(checked))
        return scheduler

    return blamed(make_checked)
