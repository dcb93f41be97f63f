"""A simulation can take seconds, so the screen runs it on another thread and goes on drawing."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self.may_start = False  # not while records are arriving: the result would be out of date at once
        self.n_done = 0

    def start(self, compute: Callable[[], T]) -> Future[T]:
        future = Future[T]()

        def work() -> None:
            try:
                future.set_result(compute())
            except Exception as error:
                future.set_exception(error)
            self.n_done += 1

        Thread(target=work, name="simulation", daemon=True).start()  # quitting would wait for an executor
        return future
