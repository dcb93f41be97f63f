"""A server's records, sorted by request."""

from string import ascii_uppercase

from streamscope.tracing.records import Arrived, Moved, Record, RequestState, Token
from streamscope.tracing.series import Series
from streamscope.tracing.track import NEVER

ENDINGS = ("length", "stop", "cancelled", "error")


def letter_of(sequence: int) -> str:
    """A request's name on the screen. A cell of the cache's map has room for no more."""
    return ascii_uppercase[sequence % len(ascii_uppercase)]


class RequestLog:
    def __init__(self, arrived: Arrived) -> None:
        self.arrived, self.moves, self.tokens = arrived, Series[Moved](), Series[Token]()
        self.letter, self.end = letter_of(arrived.sequence), NEVER

    def state_at(self, time: int) -> RequestState:
        moved = self.moves.latest(time)
        return moved.state if moved else "waiting"

    def text_at(self, time: int) -> str:
        return "".join(token.text for token in self.tokens[: self.tokens.count_at(time)])

    @property
    def n_cached(self) -> int:
        return self.moves[0].n_cached if self.moves else 0


class RequestLogs(dict[int, RequestLog]):
    """By sequence, in the order of arrival."""

    def add(self, record: Record) -> None:
        match record:
            case Token() if record.sequence in self:
                self[record.sequence].tokens.append(record)
            case Arrived():
                self[record.sequence] = RequestLog(record)
            case Moved() if record.sequence in self:
                self[record.sequence].moves.append(record)
                if record.state in ENDINGS:
                    self[record.sequence].end = record.time

    def between(self, begin: int, end: int) -> list[RequestLog]:
        """Those that were there during any of this time."""
        return [each for each in self.values() if each.arrived.since <= end and begin <= each.end]

    def forget_before(self, time: int) -> None:
        for sequence in [sequence for sequence, each in self.items() if each.end < time]:
            del self[sequence]
