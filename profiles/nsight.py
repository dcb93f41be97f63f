"""Reads the SQLite database that Nsight Systems exports. Any table or newer column may be missing."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from sys import intern
from typing import Any

from streamscope.profiles import overheads, remedies
from streamscope.profiles.events import (
    MOST_EVENTS,
    Correlation,
    DeviceEvent,
    Gpu,
    HostEvent,
    Overhead,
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
_ID = 0xFFFFFF  # a global id packs a machine, a process and a thread, with 24 bits for each of the last two
_ROWS_AT_ONCE = 2000
_WORK_COLUMNS = (
    "start end globalPid deviceId contextId streamId correlationId demangledName shortName "
    "bytes copyKind srcKind dstKind gridX gridY gridZ"
)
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
    except (sqlite3.Error, ValueError) as error:
        raise ProfileError(f"is damaged or cut short: {error}. Export it again.") from None


class _Export:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._tables = {
            name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        }
        self._strings: dict[int, str] = {}
        self._profile = Profile("Nsight Systems")
        self._devices: dict[tuple[int, int], int] = {}  # by process and context
        # The stream and the call that recorded an event, by process and event.
        self._records: dict[tuple[int, int], tuple[int | None, Correlation | None]] = {}

    def read(self) -> Generator[float, None, Profile]:
        if "StringIds" not in self._tables:
            raise ProfileError(remedies.FOREIGN_DATABASE)
        n_rows = sum(self._count(table) for table in (_CALLS, _RANGES, *_WORK))
        if n_rows > MOST_EVENTS:
            raise ProfileError(f"holds over {MOST_EVENTS:,} events, which is the limit. {remedies.SHORTER}")
        readers: list[tuple[str, str, Callable[..., None]]] = [
            *((table, _WORK_COLUMNS, partial(self._add_work, kind)) for table, kind in _WORK.items()),
            (_CALLS, "start end globalTid correlationId nameId", self._add_call),
            (_RANGES, "start end globalTid text textId", self._add_range),
            (f"{_CUPTI}OVERHEAD", "start end globalTid nameId", self._add_overhead),
            (f"{_CUPTI}CUDA_EVENT", "globalPid eventSyncId streamId correlationId", self._add_record),
            (
                f"{_CUPTI}SYNCHRONIZATION",
                "globalPid correlationId deviceId contextId streamId eventSyncId",
                self._add_target,
            ),
        ]
        profile, n_done = self._profile, 0
        for table, columns, add in readers:
            for i, row in enumerate(self._rows(table, columns), 1):
                try:
                    add(*row)
                except (TypeError, ValueError):
                    profile.leave_out(f"row {i:,} of {table}: a number is missing or wrong")
                if (n_done := n_done + 1) % _ROWS_AT_ONCE == 0:
                    yield min(1, n_done / max(1, n_rows))
        if not profile.work:
            raise profile.refusal(remedies.NO_DEVICE_EVENTS_IN_DATABASE)
        streams = {op.stream for op in profile.work}
        processes = {each.process for each in streams} | {process for process, _ in profile.threads}
        profile.processes = {process: str(process & _ID) for process in processes}
        profile.gpus = self._gpus(streams)
        for (time,) in self._rows("TARGET_INFO_SESSION_START_TIME", "utcTime"):
            profile.date = str(time or "")[:10]
        return profile

    def _add_work(self, kind: OpKind, *row: Any) -> None:
        start, end, process, device, context, stream, number, *details = row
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
        if context:
            self._devices[event.stream.process, context] = event.stream.device
        self._profile.work.append(event)

    def _add_call(
        self, begin: int, end: int, thread: int | None, number: int | None, name: int | None
    ) -> None:
        plain_name, correlation = (
            intern(_API_SUFFIX.sub("", self._string(name))),
            _correlation(thread, number),
        )
        call = HostEvent("api", plain_name, bounded(begin), bounded(end), correlation, _process(thread))
        self._profile.threads[_thread(thread)].append(call)

    def _add_range(
        self, begin: int, end: int | None, thread: int | None, text: str | None, text_id: int | None
    ) -> None:
        if end is not None and thread is not None:  # or it is a mark, or a range that never ended
            name, is_operator = _OPERATOR_SUFFIX.subn("", str(text or self._string(text_id)))
            event = HostEvent(
                "operator" if is_operator else "annotation", intern(name), bounded(begin), bounded(end)
            )
            self._profile.threads[_thread(thread)].append(event)

    def _add_overhead(self, begin: int, end: int, thread: int | None, name: int | None) -> None:
        if overheads.OF_INTEREST.search(text := self._string(name)):
            owner = _thread(thread) if thread else None
            self._profile.overheads.append(Overhead(text, bounded(begin), bounded(end), owner))

    def _add_record(
        self, process: int | None, event: int | None, stream: int | None, number: int | None
    ) -> None:
        if event and event != _NONE:
            self._records[_process(process), event] = stream, _correlation(process, number)

    def _add_target(self, *row: Any) -> None:
        process, number, device, context, stream, event = row
        if correlation := _correlation(process, number):
            # This table's deviceId can differ from that of the work. Its context does not.
            self._profile.targets[correlation] = Target(
                self._devices.get((_process(process), context), device),
                None if stream == _NONE else stream,
                *self._records.get((_process(process), event), (None, None)),
            )

    def _gpus(self, streams: set[StreamId]) -> dict[StreamId, Gpu]:
        """Work has the number by which its process knows a GPU, which CUDA_VISIBLE_DEVICES changes."""
        names, by_cuda_number = defaultdict(set), defaultdict(set)
        for number, name, cuda_number in self._rows("TARGET_INFO_GPU", "id name cuDevice"):
            names[number].add(str(name or ""))
            by_cuda_number[cuda_number].add(str(name or ""))
        rows = self._rows("TARGET_INFO_CUDA_DEVICE", "pid cudaId gpuId")
        numbers = {(pid or None, device): number for pid, device, number in rows if isinstance(number, int)}
        gpus, every_name = {}, set[str]().union(*names.values())
        for each in streams:
            number = numbers.get((each.process & _ID, each.device), numbers.get((None, each.device)))
            if number is not None:
                gpus[each] = Gpu.one_of(number, names[number])
            else:
                possible = every_name if numbers else by_cuda_number.get(each.device, every_name)
                gpus[each] = Gpu.one_of(each.device, possible)
        return gpus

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


def _process(global_id: int | None) -> int:
    """With its machine, since two machines can have the same pid."""
    return (global_id or 0) >> 24


def _thread(global_id: int | None) -> ThreadId:
    return _process(global_id), (global_id or 0) & _ID


def _correlation(global_id: int | None, number: int | None) -> Correlation | None:
    return (_process(global_id), int(number)) if number else None
