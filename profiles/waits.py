"""Finds the calls that blocked, and the work that each waited for.

A call that synchronizes is always a wait. Any other is one only if CUDA's rules and the device's times agree
that it blocked: a call can also be slow because it loads a library, and then it is no wait.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

from streamscope.profiles.events import DeviceEvent, HostEvent, Profile
from streamscope.profiles.overheads import FULL_QUEUE, SLOW_NS, overheads_by_call
from streamscope.profiles.streams import ApiCalls, Stream
from streamscope.tracing.records import Call, CallKind, Dependency, Place

# The calls that wait, by what they wait for. The names with Host, Finish and Wait are Intel's.
_SYNCHRONIZE = re.compile(
    r"(?P<Device>(Device|Ctx|Context|Thread)Synchronize|[Ss]ynchronizeDevice)"
    r"|(?P<Stream>(Stream|Queue|CommandListHost)Synchronize|[Ss]ynchronizeStream|QueueFinish$)"
    r"|(?P<Event>(Event|EventHost|FenceHost)Synchronize|[Ss]ynchronizeEvent|^(ur|pi)Events?Wait$)"
)
# These can wait for the whole device before they change its memory or its code. Freeing always does.
_MAY_SYNCHRONIZE = re.compile(r"(?!.*Async).*(Free|Malloc|Alloc|Host(Unr|R)egister|Load|Unload)")
_MAY_FILL_THE_QUEUE = re.compile(r"Launch|Memcpy|Memset|EventRecord|WaitEvent")
CLOCK_SLACK_NS = 5_000
_STAGED_AT_ONCE = 64 << 10  # CUDA takes a pageable source up to this size with the call, and returns
_NEARLY_FULL = 768  # launches. CUDA's queue holds about a thousand, less the events among them
_FEWEST_BLOCKING_LAUNCHES = 8


@lru_cache(maxsize=4096)
def _what_it_waits_for(name: str) -> str | None:
    return match.lastgroup if (match := _SYNCHRONIZE.search(name)) else None


class WaitFinder:
    def __init__(self, profile: Profile, streams: list[Stream], calls: ApiCalls) -> None:
        self._profile, self._streams, self._calls = profile, streams, calls
        self._by_process: dict[int, list[Stream]] = defaultdict(list)
        for stream in streams:
            self._by_process[stream.id.process].append(stream)
        self.overheads = overheads_by_call(profile)
        # Each launch's last operation, with its stream and the place after it.
        self.launched: dict[HostEvent, tuple[DeviceEvent, Stream, int]] = {}
        for stream in streams:
            for n, (op, call) in enumerate(zip(stream.work, stream.launches, strict=True), 1):
                if call and (call not in self.launched or self.launched[call][0].end <= op.end):
                    self.launched[call] = op, stream, n
        # As under CUDA_LAUNCH_BLOCKING=1. By chance, only some launches would outlast their kernels.
        kernels = [(call, op) for call, (op, *_) in self.launched.items() if op.kind == "kernel"]
        n_inside = Counter(
            call.process for call, op in kernels if call.begin <= op.start <= op.end <= call.end
        )
        self._launches_block = {
            process: n_inside[process] >= max(_FEWEST_BLOCKING_LAUNCHES, 0.98 * n_kernels)
            for process, n_kernels in Counter(call.process for call, _ in kernels).items()
        }

    def find_all(self) -> dict[HostEvent, Call]:
        """A runtime's wait may call the driver's. That is one wait, and the outer call is the program's."""
        waits = {}
        for events in self._profile.threads.values():
            found = [(call, wait) for call in events if call.kind == "api" and (wait := self._as_wait(call))]
            until = -1
            for call, wait in sorted(found, key=lambda each: (each[0].begin, -each[0].end)):
                if call.end > until or call.begin == until:
                    waits[call], until = wait, call.end
        return waits

    def _as_wait(self, call: HostEvent) -> Call | None:
        if what := _what_it_waits_for(call.name):
            return self._synchronize(call, what)
        if not self._by_process[call.process]:
            return None
        if self._profile.platform == "cpu":  # every launch is slow there, so the times would mislead
            return self._as_stated(call)
        kind = self.launched[call][0].kind if call in self.launched else None
        is_copy = "Memcpy" in call.name or (kind in ("upload", "download") and "Launch" not in call.name)
        if is_copy and (wait := self._copy(call)):
            return wait
        if kind == "kernel" and self._launches_block[call.process]:
            return self._for_its_own_work(call, "blocking launch")
        if call.end - call.begin < SLOW_NS:
            return None
        if _MAY_FILL_THE_QUEUE.search(call.name) and (wait := self._queue_full(call)):
            return wait
        if _MAY_SYNCHRONIZE.match(call.name):
            return self._implicit(call, least_share=0.1 if "Free" in call.name else 0.9)
        # A first launch loads its kernel's code. And the profiler may have lost a copy.
        may_block = "Launch" in call.name or ("Memcpy" in call.name and call not in self.launched)
        return (
            self._implicit(call, least_share=0.9)
            if may_block and call.end - call.begin >= 10 * SLOW_NS
            else None
        )

    def dependencies(self) -> Iterator[Dependency]:
        """Where one stream waited for another. Only some files say so."""
        awaited: dict[Place, list[Place]] = defaultdict(list)
        for correlation, target in self._profile.targets.items():
            call = self._calls.get(correlation)
            if call and "WaitEvent" in call.name and (event := self._event_place(call)):
                waiter = self._stream_named(call, target.stream)
                if waiter and waiter.index != event.stream and event.n_ops:
                    awaited[Place(waiter.index, waiter.n_queued_before(call) + 1)].append(event)
        for place, events in awaited.items():
            if place.n_ops <= len(self._streams[place.stream].work):
                yield Dependency(place, max(events, key=self.end_of))

    def end_of(self, place: Place) -> int:
        return self._streams[place.stream].ended[place.n_ops - 1] if place.n_ops else 0

    # Each kind of wait

    def _synchronize(self, call: HostEvent, what: str) -> Call:
        if not self._by_process[call.process]:  # the file has none of this process's work
            return Call(call.name, None, (Place(0, 0),), "wait", is_inferred=True)
        target = self._profile.targets.get(call.correlation) if call.correlation else None
        named: Place | None = None
        if what == "Event":
            named = self._event_place(call)
        elif what == "Stream" and target and (stream := self._stream_named(call, target.stream)):
            named = Place(stream.index, stream.n_queued_before(call))
        if named:
            return Call(call.name, None, (named,), "wait")
        last = self._last_to_finish(call, must_be_empty=what != "Event")
        if what in ("Event", "Stream"):
            is_explained = call.begin < self.end_of(last) and (what == "Event" or self._is_all(call, last))
            if not is_explained and call.end - call.begin >= SLOW_NS:
                last = self._just_after(call, must_be_empty=what == "Stream") or last
            return Call(call.name, None, (last,), "wait", is_inferred=True)
        devices = {stream.id.device for stream in self._by_process[call.process]}
        is_named = target is not None and target.device in devices
        places = self._whole_device(call, target.device if target and is_named else self._device_of(last))
        return Call(call.name, None, places, "wait", is_inferred=len(devices) > 1 and not is_named)

    def _copy(self, call: HostEvent) -> Call | None:
        # Intel's calls can block or not under one name, so there the times must tell.
        is_intel = "Enqueue" in call.name or "Append" in call.name
        is_async = is_intel or "Async" in call.name
        if call not in self.launched:
            is_sure_to_block = not is_async and re.search("DtoH|WithStream", call.name)
            last = self._last_to_finish(call, must_be_empty=True)
            if is_sure_to_block or (not is_async and self.end_of(last) > call.begin):
                return Call(call.name, None, (last,), "blocking copy", is_inferred=True)
            return None
        op, stream, n = self.launched[call]
        has_run = op.end <= call.end + CLOCK_SLACK_NS
        if is_intel:
            is_blocking = call.begin < op.end <= call.end and op.kind in ("upload", "download")
            return (
                self._for_its_own_work(call, "blocking copy")._replace(is_inferred=True)
                if is_blocking
                else None
            )
        if op.kind == "download" and op.memory == "pageable":
            return self._for_its_own_work(call, "pageable copy")
        if not is_async and (has_run or op.kind in ("upload", "download")):
            return self._for_its_own_work(call, "blocking copy")
        if op.kind not in ("upload", "download") or op.memory == "pinned" or op.start > call.end:
            return None
        if op.memory == "pageable" and op.bytes > _STAGED_AT_ONCE:
            return self._for_its_own_work(call, "pageable copy")
        # ROCm does not say what the host's memory is, so the times must tell.
        busy_until = max(stream.ended[n - 2] if n > 1 else 0, call.begin) + op.end - op.start
        if call.end - call.begin >= SLOW_NS and (call.begin + call.end) // 2 < busy_until and has_run:
            return self._for_its_own_work(call, "pageable copy")._replace(is_inferred=not op.memory)
        return None

    def _for_its_own_work(self, call: HostEvent, kind: CallKind) -> Call:
        _, stream, n = self.launched[call]
        return Call(call.name, None, (Place(stream.index, n),), kind)

    def _as_stated(self, call: HostEvent) -> Call | None:
        if not (kind := self._profile.blocked.get(call.correlation)) or call not in self.launched:
            return None
        if kind != "queue full":
            return self._for_its_own_work(call, kind)
        stream = self.launched[call][1]
        return Call(call.name, None, (Place(stream.index, stream.n_ended_by(call.end)),), kind)

    def _queue_full(self, call: HostEvent) -> Call | None:
        reported = sum(
            each.end - each.begin for each in self.overheads.get(call, []) if each.name == FULL_QUEUE
        )
        is_reported = 2 * reported > call.end - call.begin
        stream = self.launched[call][1] if call in self.launched else None
        if not is_reported and not (stream and stream.n_launches_pending(call) >= _NEARLY_FULL):
            return None
        last_done = Place(stream.index, stream.n_ended_by(call.end)) if stream else self._last_to_finish(call)
        return Call(call.name, None, (last_done,), "queue full", is_inferred=not is_reported)

    def _implicit(self, call: HostEvent, least_share: float) -> Call | None:
        """It waited if the device was still at work for that share of the call, and done by its end."""
        places = self._whole_device(call, self._device_of(self._last_to_finish(call, must_be_empty=True)))
        done = max(map(self.end_of, places))
        if done - call.begin > least_share * (call.end - call.begin) and done <= call.end + CLOCK_SLACK_NS:
            kind: CallKind = "blocking copy" if "Memcpy" in call.name else "implicit wait"
            return Call(call.name, None, places, kind, is_inferred=True)
        return None

    # What was waited for

    def _is_all(self, call: HostEvent, place: Place) -> bool:
        return place.n_ops == self._streams[place.stream].n_queued_before(call)

    def _device_of(self, place: Place) -> int:
        return self._streams[place.stream].id.device

    def _whole_device(self, call: HostEvent, device: int) -> tuple[Place, ...]:
        streams = (each for each in self._by_process[call.process] if each.id.device == device)
        return tuple(Place(each.index, each.n_queued_before(call)) for each in streams)

    def _stream_named(self, call: HostEvent, number: int | None) -> Stream | None:
        """By its number. Only if two GPUs have that, also by the device that the call was about."""
        target = self._profile.targets.get(call.correlation) if call.correlation else None
        streams = (each for each in self._by_process[call.process] if each.id.number == number)
        return max(streams, key=lambda each: bool(target and each.id.device == target.device), default=None)

    def _event_place(self, call: HostEvent) -> Place | None:
        """An event stands for all that was on its stream when it was recorded."""
        if not (target := call.correlation and self._profile.targets.get(call.correlation)):
            return None
        stream, record = self._stream_named(call, target.event_stream), self._calls.get(target.event_record)
        return Place(stream.index, stream.n_queued_before(record)) if stream and record else None

    def _last_to_finish(self, call: HostEvent, *, must_be_empty: bool = False) -> Place:
        """Of the work that was queued before this call, what ended last before it returned."""
        candidates = []
        for stream in self._by_process[call.process]:
            n_queued, n_ended = stream.n_queued_before(call), stream.n_ended_by(call.end + CLOCK_SLACK_NS)
            place = Place(stream.index, min(n_queued, n_ended))
            candidates.append((n_ended >= n_queued or not must_be_empty, self.end_of(place), place))
        return max(candidates)[2]

    def _just_after(self, call: HostEvent, *, must_be_empty: bool) -> Place | None:
        """A long wait that nothing else explains was for what ends soon after: the device's clock is late."""
        places = []
        for stream in self._by_process[call.process]:
            n_queued = stream.n_queued_before(call)
            n_ops = n_queued if must_be_empty else min(n_queued, stream.n_ended_by(call.end) + 1)
            places.append(Place(stream.index, n_ops))
        late = [place for place in places if 0 < self.end_of(place) - call.end < (call.end - call.begin) / 2]
        return min(late, key=self.end_of, default=None)
