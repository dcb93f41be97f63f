"""What a recording leaves out, since people post them: whole paths, unused source, and clients' text."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import astuple, replace

from streamscope.common.paths import shorten_paths
from streamscope.tracing import records
from streamscope.tracing.ok_lines import ok_lines
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Record
from streamscope.tracing.requests import ENDINGS

# Numbers, and what was said to the model and by it.
_AS_THEY_ARE: tuple[type, ...] = (
    records.Enqueued,
    records.Finished,
    records.LaunchTimes,
    records.Asked,
    records.Token,
)
_AS_THEY_ARE += (records.Arrived, records.Moved, records.Blocks)
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_LONGEST_FRAME = 1000
_FARTHEST_LINE = 10  # of a long statement, from its launch
_FRAME = re.compile(r'([ |]*)File ".*", line \d')  # the lines below it that are further in are source
_SOURCE_IN_ESCAPED_TRACEBACK = re.compile(r'(", line \d+[^\\\n]*\\n)(?:    .*?\\n)+')  # as in a log of JSON
_SOURCE_IN_WARNING = re.compile(r"(:\d+: \w*Warning: (?s:.*?)\n)  \S.*\n")


def with_short_paths(record: Record, folder: Path | None = None) -> Record:
    def shortened(value: Any) -> Any:
        match value:
            case str():
                return shorten_paths(value, folder)
            case records.Call(name=name, source=source, library=library):  # there are many, so be quick
                has_path = "/" in name or "/" in source or "\\" in name + source or library.startswith("/")
                return records.Call(*map(shortened, value)) if has_path else value
            case records.OpInfo():
                return records.OpInfo(*map(shortened, value))
            case list() if value and not isinstance(value[0], int):
                return list(map(shortened, value))
            case dict():
                return {key: shortened(each) for key, each in value.items()}
        return value

    return record if isinstance(record, _AS_THEY_ARE) else type(record)(*map(shortened, astuple(record)))


class ClientFilter:
    """Of a private request it lets through the lengths and the times, and nothing that was said."""

    def __init__(self) -> None:
        self._private: set[int] = set()

    def __call__(self, record: Record) -> Record:
        match record:
            case records.Token() if record.sequence in self._private:
                return records.Token(record.time, None, "", [], record.sequence)
            case records.Arrived(is_private=True):
                self._private.add(record.sequence)
                return replace(record, text="")
            case records.Moved() if record.state in ENDINGS:
                self._private.discard(record.sequence)
        return record


class SourceFilter:
    """Holds back a script's files, and lets each statement through when it first launches or waits."""

    def __init__(self, files: dict[str, list[str]]) -> None:
        self._files = files
        self._trees: dict[str, ast.AST] = {}
        self._seen: set[str] = set()
        self._line = self._indent_of_source = ""  # a traceback may be printed in any pieces

    def __call__(self, batch: Iterable[Record]) -> Iterator[Record]:
        for record in batch:
            match record:
                case records.SourceFile(name, lines):
                    self._files[name] = lines
                    continue
                case records.Printed():
                    record = self.without_quoted_source(record)
                case records.Calls(calls=calls) if self._files:
                    yield from self.excerpts(call.source for call in calls if call)
                case records.Race(first, second):
                    yield from self.excerpts([first, second])
            yield record

    def excerpts(self, places: Iterable[str]) -> Iterator[records.SourceLines]:
        """For each file:line that is new."""
        for place in places:
            if place not in self._seen:
                self._seen.add(place)
                name, _, number = place.rpartition(":")
                if (lines := self._files.get(name)) and number.isdecimal():
                    numbers = sorted({int(number), *_statement_at(self._tree(name), int(number))})
                    kept = [(n, lines[n - 1]) for n in numbers if 0 < n <= len(lines)]
                    code = [each for each in kept if each[1].lstrip()[:1] != "#"]
                    yield records.SourceLines(name, code, sorted(ok_lines(lines).intersection(numbers)))

    def without_quoted_source(self, printed: records.Printed) -> records.Printed:
        kept = []
        for piece in re.findall(r".*\n|.+", printed.text):
            self._line = (self._line + piece)[:_LONGEST_FRAME]
            if not (is_source := self._indent_of_source and self._line.startswith(self._indent_of_source)):
                kept.append(piece)
            if piece.endswith("\n"):
                if not is_source:
                    self._indent_of_source = f"{frame[1]}  " if (frame := _FRAME.match(self._line)) else ""
                self._line = ""
        text = _SOURCE_IN_ESCAPED_TRACEBACK.sub(r"\1", _SOURCE_IN_WARNING.sub(r"\1", "".join(kept)))
        return records.Printed(printed.time, text)

    def _tree(self, name: str) -> ast.AST:
        if name not in self._trees:
            self._trees[name] = ast.Module([], [])
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                self._trees[name] = ast.parse("\n".join(self._files[name]))
        return self._trees[name]


def _statement_at(node: ast.AST, line: int) -> Iterator[int]:
    """Its lines, after the heading of each class, function, loop and other block that it is in."""
    blocks = [each for each in ast.iter_child_nodes(node) if isinstance(each, _BLOCKS)]
    if isinstance(node, ast.stmt | ast.ExceptHandler):
        last = _span(blocks[0]).start - 1 if blocks else node.end_lineno or 0
        if line <= last:
            yield from range(max(node.lineno, line - _FARTHEST_LINE), min(last, line + _FARTHEST_LINE) + 1)
        yield node.lineno
    for each in blocks:
        if line in _span(each):
            yield from _statement_at(each, line)


def _span(node: Any) -> range:
    if isinstance(node, ast.match_case):  # which has no lines of its own
        return range(node.pattern.lineno, _span(node.body[-1]).stop)
    return range(node.lineno, node.end_lineno + 1)


def drop_unused_source(recording: Recording) -> None:
    """A recording in format 2 holds a script's whole files. An export of it must not."""
    only_used = SourceFilter(recording.sources)
    places = [span.source for thread in recording.threads for span in thread.spans if span]
    places += [place for race in recording.races for place in (race.first, race.second)]
    recording.extend(only_used.excerpts(places))
    recording.printed[:] = map(only_used.without_quoted_source, recording.printed)
    recording.sources = {}
