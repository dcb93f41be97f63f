"""Reads the SQLite database that Nsight Systems exports. Any table or newer column may be missing."""

import re
import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from sys import intern
from typing import Any

from streamscope.tracing.profiles import remedies
from streamscope.tracing.profiles.events import (
    MOST_EVENTS,
    Correlation,
    DeviceEvent,
    HostEvent,
    Profile,
    ProfileError,
    StreamId,
    Target,
    ThreadId,
    bounded,
)
from streamscope.tracing.records import HostMemory, OpKind

_CUPTI = "CUPTI_ACTIVITY_KIND_"
_CALLS, _RANGES = f"{_CUPTI}RUNTIME", "NVTX_EVENTS"
_WORK: dict[str, OpKind] = {
    f"{_CUPTI}KERNEL": "kernel",
    f"{_CUPTI}MEMCPY": "copy",
    f"{_CUPTI}MEMSET": "memset",
    f"{_CUPTI}GRAPH_TRACE": "graph",
}
_COPY_KINDS: dict[int, OpKind] = {
    1: "upload",
    3: "upload",
    11: "upload",
    2: "download",
    4: "download",
    12: "download",
}
_MEMORY_KINDS: dict[int, HostMemory] = {0: "pageable", 1: "pinned"}
_NONE = 2**32 - 1  # of a stream or an event
_ROWS_AT_ONCE = 2000
# As in cudaMemcpy_v3020 and cuMemcpyDtoH_v2_ptds.
_API_SUFFIX = re.compile(r"(_v\d+|_ptsz|_ptds)+$")
# torch.autograd.profiler.emit_nvtx gives each operator a range like "aten::item, seq = 0, op_id = 7".
_OPERATOR_SUFFIX = re.compile(r", (seq|op_id|sizes) = .*", re.DOTALL)


def read_database(path: Path) -> Generator[float, None, Profile]:
    """Yields the share that is done."""
    try:
        # `immutable` also keeps SQLite from making files of its own beside this one.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            return (yield from _Export(database).read())
    except ProfileError:
        raise
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise ProfileError(f"is damaged or cut short: {error}. Export it again.") from None


class _Export:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._tables = {
            name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        }
        self._strings: dict[int, str] = {}
        self._profile = Profile("Nsight Systems")

    def read(self) -> Generator[float, None, Profile]:
        if "StringIds" not in self._tables:
            raise ProfileError(remedies.FOREIGN_DATABASE)
        n_rows = sum(self._count(table) for table in (_CALLS, _RANGES, *_WORK))
        if n_rows > MOST_EVENTS:
            raise ProfileError(f"holds over {MOST_EVENTS:,} events, which is the limit. {remedies.SHORTER}")
        if not any(map(self._count, _WORK)):
            raise ProfileError(remedies.NO_DEVICE_EVENTS_IN_DATABASE)
        profile = self._profile
        for i, event in enumerate(self._events()):
            if isinstance(event, DeviceEvent):
                profile.work.append(event)
            else:
                profile.threads[event[0]].append(event[1])
            if i % _ROWS_AT_ONCE == 0:
                yield i / n_rows
        self._read_targets()
        for name, begin, end in self._rows(f"{_CUPTI}OVERHEAD", "nameId start end"):
            if self._string(name) == "Command Buffer Full":
                profile.full_queues.append((bounded(begin), bounded(end)))
        profile.gpus = {number: str(name) for number, name in self._rows("TARGET_INFO_GPU", "id name")}
        for (time,) in self._rows("TARGET_INFO_SESSION_START_TIME", "utcTime"):
            profile.date = str(time or "")[:10]
        return profile

    def _events(self) -> Iterator[DeviceEvent | tuple[ThreadId, HostEvent]]:
        for table, kind in _WORK.items():
            yield from self._work(table, kind)
        for begin, end, thread, number, name in self._rows(
            _CALLS, "start end globalTid correlationId nameId"
        ):
            name, correlation = intern(_API_SUFFIX.sub("", self._string(name))), _correlation(thread, number)
            yield _thread(thread), HostEvent("api", name, bounded(begin), bounded(end), correlation)
        for begin, end, thread, text, name in self._rows(_RANGES, "start end globalTid text textId"):
            if end is not None and thread is not None:  # or it is a mark, or a range that never ended
                name, is_operator = _OPERATOR_SUFFIX.subn("", str(text or self._string(name)))
                event = HostEvent(
                    "operator" if is_operator else "annotation", intern(name), bounded(begin), bounded(end)
                )
                yield _thread(thread), event

    def _work(self, table: str, kind: OpKind) -> Iterator[DeviceEvent]:
        columns = (
            "start end globalPid deviceId streamId correlationId demangledName shortName "
            "bytes copyKind srcKind dstKind gridX gridY gridZ"
        )
        for start, end, process, device, stream, number, *details in self._rows(table, columns):
            full_name, short_name, n_bytes, copy_kind, source, destination, *grid = details
            event = DeviceEvent(
                _COPY_KINDS.get(copy_kind, kind),
                self._string(full_name) or self._string(short_name),
                StreamId(_process(process), int(device or 0), int(stream)),
                bounded(start),
                bounded(end),
                _correlation(process, number),
                (bounded(grid[0] or 0), bounded(grid[1] or 0), bounded(grid[2] or 0)),
                bounded(n_bytes or 0),
            )
            if event.kind in ("upload", "download"):
                event.memory = _MEMORY_KINDS.get(source if event.kind == "upload" else destination, "")
            yield event

    def _read_targets(self) -> None:
        recorded = {
            (_process(process), event): (stream, _correlation(process, number))
            for process, event, stream, number in self._rows(
                f"{_CUPTI}CUDA_EVENT", "globalPid eventSyncId streamId correlationId"
            )
            if event not in (None, 0, _NONE)
        }
        columns = "globalPid correlationId deviceId streamId eventSyncId"
        for process, number, device, stream, event in self._rows(f"{_CUPTI}SYNCHRONIZATION", columns):
            if correlation := _correlation(process, number):
                record = recorded.get((_process(process), event), (None, None))
                self._profile.targets[correlation] = Target(
                    device, None if stream == _NONE else stream, *record
                )

    # The names of tables and columns in these statements are all our own.

    def _rows(self, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
        """With None for a column that this version lacks."""
        if table not in self._tables:
            return iter(())
        present = {row[1] for row in self._database.execute(f"PRAGMA table_info({table})")}
        chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns.split())
        return self._database.execute(f"SELECT {chosen} FROM {table}")

    def _count(self, table: str) -> int:
        """No further than the limit."""
        statement = f"SELECT count(*) FROM (SELECT 1 FROM {table} LIMIT {MOST_EVENTS + 1})"
        return int(self._database.execute(statement).fetchone()[0]) if table in self._tables else 0

    def _string(self, number: int | None) -> str:
        if number is None:
            return ""
        if number not in self._strings:
            row = self._database.execute("SELECT value FROM StringIds WHERE id = ?", (number,)).fetchone()
            self._strings[number] = str(row[0]) if row else ""
        return self._strings[number]


# A global id packs a machine, a process and a thread, with 24 bits for each of the last two.


def _process(global_id: int | None) -> int:
    return (global_id or 0) >> 24 & 0xFFFFFF


def _thread(global_id: int | None) -> ThreadId:
    return _process(global_id), (global_id or 0) & 0xFFFFFF


def _correlation(global_id: int | None, number: int | None) -> Correlation | None:
    return (_process(global_id), int(number)) if number else None
