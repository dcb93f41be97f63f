"""A run as far as it is known: its records, checked against each other and indexed by time."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, repeat
from typing import Any

from msgspec.structs import replace

from streamscope.tracing import records
from streamscope.tracing.host_thread import HostThread, Span
from streamscope.tracing.ok_lines import ok_lines
from streamscope.tracing.records import OpInfo, Place, Record
from streamscope.tracing.requests import RequestLogs
from streamscope.tracing.series import Series
from streamscope.tracing.track import NEVER, Op, Track

_NO_PASS = records.Pass(0, 0, 0)
_new_op = partial(tuple.__new__, Op)  # as Op._make, with no call of a Python function


class Recording:
    """All that the screen and the report know of a run. A file and a live engine fill it in the same way."""

    def __init__(self, initial: Iterable[Record] = ()) -> None:
        self.status = records.Status("Starting")
        self.info: records.RunInfo | None = None
        self.fault: records.Fault | None = None
        self.failure: records.Failed | None = None
        self.cut_because: str | None = None
        self.is_held = False
        self.horizon = self.clock_error = 0
        self.version = 0  # rises with every change

        self.table: list[OpInfo] = []
        self.code: dict[str, records.KernelCode] = {}
        self.tracks: list[Track] = []
        self.dependencies: dict[Place, Place] = {}

        self.threads = [HostThread("")]
        self.notes: list[str] = []
        self.sources: dict[str, list[str]] = {}
        self.excerpts: dict[str, dict[int, str]] = {}  # of the files that `sources` lacks
        self.ok_places: set[str] = set()  # each file:line whose waits are meant
        self.races: list[records.Race] = []
        self._unchecked: dict[str, None] = {}  # each message once, in order

        self.first_step = 0  # the number of `steps[0]`, which is 0 until some are forgotten
        self.steps = Series[records.StepBegan]()
        self.switches = Series[records.Switched]()
        self.loops = Series[records.HostLoop]()
        self.questions = Series[records.Asked]()
        self.passes = Series[records.Pass]()
        self.reads = Series[records.Read]()
        self.tokens = Series[records.Token]()
        self.guesses = Series[records.Guessed]()
        self.discards = Series[records.Discarded]()
        self.stops = Series[records.Stopped]()
        self.holds = Series[records.Held]()
        self.unexplained = Series[records.Unexplained]()
        self.printed = Series[records.Printed]()
        self.collections = Series[records.Collected]()
        self.arrivals = Series[records.Arrived]()
        self.moves = Series[records.Moved]()
        self.blocks = Series[records.Blocks]()
        self.requests = RequestLogs()
        self._series: dict[type, Series[Any]] = {
            records.StepBegan: self.steps,
            records.Switched: self.switches,
            records.HostLoop: self.loops,
            records.Asked: self.questions,
            records.Pass: self.passes,
            records.Read: self.reads,
            records.Token: self.tokens,
            records.Guessed: self.guesses,
            records.Discarded: self.discards,
            records.Stopped: self.stops,
            records.Held: self.holds,
            records.Printed: self.printed,
            records.Unexplained: self.unexplained,
            records.Collected: self.collections,
            records.Arrived: self.arrivals,
            records.Moved: self.moves,
            records.Blocks: self.blocks,
        }
        self.extend(initial)

    def extend(self, new: Iterable[Record]) -> None:
        for record in new:
            self.add(record)

    def add(self, record: Record) -> None:
        """Raises ValueError for a record that cannot follow those before it."""
        self.version += 1
        if (series := self._series.get(type(record))) is not None:
            series.add(record)
            self.requests.add(record)
            self.is_held |= type(record) is records.Held
            return
        match record:
            case records.Enqueued():
                self._track(record.stream).add_enqueued(record, self.table)
            case records.Finished():
                self._track(record.stream).add_finished(record)
                self.clock_error = max(self.clock_error, record.clock_error)
            case records.Calls():
                if record.thread >= len(self.threads):
                    raise ValueError(f"thread {record.thread} was never opened")
                self.threads[record.thread].add(record)
            case records.Horizon():
                self.horizon = max(self.horizon, record.time)
            case records.Dependency():
                self.dependencies[record.waiter] = record.awaited
            case records.OpTable():
                self.table += record.entries
            case records.Resumed():
                self.is_held = False
            case records.StreamOpened():
                self.tracks.append(Track(record))
            case records.ThreadOpened() if self.host.name:
                self.threads.append(HostThread(record.name))
            case records.ThreadOpened():
                self.host.name = record.name
            case records.LaunchTimes():
                self._track(record.stream).launch_times.update(record.launches)
            case records.SourceFile():
                self.sources[record.name] = record.lines
                self.ok_places.update(f"{record.name}:{n}" for n in ok_lines(record.lines))
            case records.SourceLines():
                self.excerpts.setdefault(record.name, {}).update(record.lines)
                self.ok_places.update(f"{record.name}:{n}" for n in record.ok_lines)
            case records.Race():
                self.races.append(record)
            case records.Unchecked():
                self._unchecked[record.message] = None
            case records.Note() if record.text not in self.notes:
                self.notes.append(record.text)
            case records.KernelCode():
                self.code[record.variant] = record
            case records.Status():
                self.status = record
            case records.RunInfo():
                self.info = record
            case records.Fault():
                self.fault = self.fault or record
            case records.Failed():
                self.failure = record
            case records.CutShort():
                self.cut_because = self.cut_because or record.cause

    def _track(self, stream: int) -> Track:
        if stream >= len(self.tracks):
            raise ValueError(f"stream {stream} was never opened")
        return self.tracks[stream]

    def complete(self) -> None:
        """No more will come, so the horizon is the last time in any record."""
        times = [self.horizon, *(thread.times[-1] for thread in self.threads if thread.times)]
        times += [series[-1].time for series in self._series.values() if series]
        for track in self.tracks:
            times += [*track.enqueued[-1:], *track.ends[-1:]]
        self.horizon = max(times)

    @property
    def size(self) -> int:
        """Its memory, in units of what one operation takes."""
        n_calls = sum(len(thread.spans) for thread in self.threads)
        return (
            sum(len(track.ops) for track in self.tracks)
            + 4 * (n_calls + len(self.printed))
            + 64 * len(self.steps)
        )

    def forget_before(self, time: int) -> None:
        """So that an endless run takes bounded memory. If a step is under way then, its rest is kept."""
        n_steps = self.steps.count_at(time) - 1
        self.steps[: n_steps + 1] = [replace(self.steps[n_steps], time=time)]
        self.first_step += n_steps
        self.version += 1
        # What was in force then is kept, and so are the passes that may still have been queued.
        kept: dict[type, int] = {records.Switched: 1, records.HostLoop: 1, records.Asked: 1, records.Pass: 8}
        kept[records.Blocks] = 1
        self.requests.forget_before(time)
        for kind, series in self._series.items():
            del series[: max(0, series.count_at(time - 1) - kept.get(kind, 0))]
        for track in self.tracks:
            track.forget_before(time)
        for thread in self.threads:
            thread.forget_before(time)
        self.dependencies = {waiter: on for waiter, on in self.dependencies.items() if self.op_before(waiter)}

    # Looking things up

    @property
    def kind(self) -> records.RunKind:
        return self.info.kind if self.info else "model"

    @property
    def is_server(self) -> bool:
        return bool(self.blocks)

    @property
    def predicted_for(self) -> str | None:
        return self.info.predicted_for if self.info else None

    @property
    def unchecked(self) -> list[str]:
        """Why the check may have missed a race."""
        has_no_end = self.kind == "script" and (self.cut_because or not self.stops)
        return [*self._unchecked, *(["The script was not followed to its end."] if has_no_end else [])]

    @property
    def has_stopped(self) -> bool:
        """Whether the last answer, or the script, came to its end."""
        return bool(self.stops and self.steps) and self.stops[-1].time >= self.steps[-1].time

    @property
    def step_word(self) -> str:
        return "token" if self.kind == "model" and not (self.is_server or self.guesses) else "step"

    @property
    def host(self) -> HostThread:
        """The main thread: in a profile, the one that marks the steps, or else launches most."""
        return self.threads[0]

    @property
    def launching_threads(self) -> list[HostThread]:
        """The main thread, and those that do a real part of the launching, as autograd's does."""
        most = max(len(thread.launches) for thread in self.threads)
        return [self.host, *(thread for thread in self.threads[1:] if 10 * len(thread.launches) > most)]

    @property
    def script_files(self) -> list[str]:
        """Those of which we have any source."""
        return [*self.sources, *self.excerpts]

    def lines_of(self, file: str) -> dict[int, str]:
        """A script's source, by line number. A saved run has only the statements that launch or wait."""
        return dict(enumerate(self.sources.get(file, []), 1)) or self.excerpts.get(file, {})

    def op(self, stream: int, i: int) -> Op:
        """By its index in the stream's track."""
        track = self.tracks[stream]
        times = (track.starts[i], track.own_ends[i]) if i < len(track.ends) else (NEVER, NEVER)
        its_pass = self.passes.latest(track.enqueued[i]) or _NO_PASS
        launch = track.first + i, track.enqueued[i], track.costs[i]
        batch = its_pass.position, its_pass.n_tokens
        more = sum(track.more_bytes[i : i + 1]), sum(track.more_flops[i : i + 1])
        op = Op(self.table[track.ops[i]], stream, *launch, *times, *batch, *more)
        return next(_with_attention([op], its_pass)) if its_pass.sequences else op

    def ops(self, stream: int, begin: int, end: int) -> Iterator[Op]:
        """The same for a range, a pass at a time, which is several times faster."""
        track, passes = self.tracks[stream], self.passes
        while begin < end:
            n = passes.count_at(track.enqueued[begin])
            its_pass = passes[n - 1] if n else _NO_PASS
            stop = bisect_left(track.enqueued, passes[n].time, begin, end) if n < len(passes) else end
            part = slice(begin, stop)
            infos = map(self.table.__getitem__, track.ops[part])
            launches = count(track.first + begin), track.enqueued[part], track.costs[part]
            times = (chain(each[part], repeat(NEVER)) for each in (track.starts, track.own_ends))
            batch = repeat(its_pass.position), repeat(its_pass.n_tokens)
            more = (chain(each[part], repeat(0)) for each in (track.more_bytes, track.more_flops))
            ops = map(_new_op, zip(infos, repeat(stream), *launches, *times, *batch, *more))
            yield from _with_attention(ops, its_pass) if its_pass.sequences else ops
            begin = stop

    def launch_time(self, op: Op) -> int | None:
        """When its launch began. None if a profile has the operation, but not its launch."""
        return self.tracks[op.stream].launch_times.get(op.number, op.enqueued)

    def op_before(self, place: Place) -> Op | None:
        if place.stream < len(self.tracks):
            track = self.tracks[place.stream]
            if 0 <= (i := place.n_ops - 1 - track.first) < len(track.ops):
                return self.op(place.stream, i)
        return None

    def ops_enqueued(self, begin: int = 0, end: int = NEVER) -> list[Op]:
        """What the host enqueued in [begin, end), stream by stream."""
        return [
            op
            for stream, track in enumerate(self.tracks)
            for op in self.ops(stream, bisect_left(track.enqueued, begin), bisect_left(track.enqueued, end))
        ]

    def launches_kernel(self, begin: int, end: int = NEVER) -> bool:
        for track in self.tracks:
            ops = track.ops[bisect_left(track.enqueued, begin) : bisect_left(track.enqueued, end)]
            if any(self.table[index].kind == "kernel" for index in ops):
                return True
        return False

    def ops_running(self, begin: int, end: int) -> list[Op]:
        """What ran during any of [begin, end), stream by stream."""
        return [
            op
            for stream, track in enumerate(self.tracks)
            for op in self.ops(stream, bisect_left(track.ends, begin), bisect_left(track.starts, end))
        ]

    def spans_begun(self, begin: int = 0, end: int = NEVER) -> list[Span]:
        return self.host.spans_begun(begin, end)

    def span_at(self, time: int) -> Span | None:
        return self.host.span_at(time)

    def unexplained_in(self, begin: int, end: int) -> list[tuple[int, int]]:
        return _parts_within(self.unexplained, begin, end)

    def collections_in(self, begin: int, end: int) -> list[tuple[int, int]]:
        return _parts_within(self.collections, begin, end)

    def depth_at(self, time: int) -> int:
        return sum(track.depth_at(time) for track in self.tracks)


def _with_attention(ops: Iterable[Op], batch: records.Pass) -> Iterator[Op]:
    """Attention reads the keys of each sequence, and compares them with that one's queries."""
    n_keys = sum(position + n for _, position, n in batch.sequences)
    n_pairs = sum(n * position + n * (n + 1) // 2 for _, position, n in batch.sequences)
    for op in ops:
        if per_key := op.info.bytes_per_position:
            yield op._replace(more_bytes=n_keys * per_key, more_flops=n_pairs * op.info.flops_per_position)
        else:
            yield op


def _parts_within(
    series: Series[records.Unexplained] | Series[records.Collected], begin: int, end: int
) -> list[tuple[int, int]]:
    stretches = series[max(0, series.count_at(begin) - 1) : series.count_at(end - 1)]
    return [(max(begin, each.time), min(end, each.end)) for each in stretches if each.end > begin]
