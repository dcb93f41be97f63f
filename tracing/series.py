"""Records of one class, which can be looked up by time."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Protocol, TypeVar

from streamscope.tracing.track import NEVER

_TIME = attrgetter("time")


class _Timed(Protocol):
    @property
    def time(self) -> int: ...


T = TypeVar("T", bound=_Timed)


class Series(list[T]):
    """Records of one class, in the order of their times."""

    def add(self, record: T) -> None:
        if self and record.time < self[-1].time:
            raise ValueError("it is out of order")
        self.append(record)

    def count_at(self, time: int) -> int:
        return bisect_right(self, time, key=_TIME)

    def latest(self, time: int = NEVER) -> T | None:
        return self[n - 1] if (n := self.count_at(time)) else None

    def between(self, begin: int, end: int) -> list[T]:
        return self[bisect_left(self, begin, key=_TIME) : bisect_left(self, end, key=_TIME)]

    def first_between(self, begin: int, end: int = NEVER) -> T | None:
        i = bisect_left(self, begin, key=_TIME)
        return self[i] if i < len(self) and self[i].time < end else None
