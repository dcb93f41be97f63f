"""`torch.profiler` for a script. torch's own profiler records the host, and we edit what it returns.

`profiler_host.py` takes our own calls out, `profiler_cuda.py` adds what CUDA would report, and
`profiler_result.py` hands both back to torch, which makes its tables from them as usual.
"""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, ProfilerState, _RecordFunctionFast
from torch.autograd import profiler

from streamscope.emulator import operations
from streamscope.emulator.gpu import gpu
from streamscope.emulator.memory import DeviceMemory, Unobserved
from streamscope.emulator.profiler_cuda import PROFILER, DeviceLog, link
from streamscope.emulator.profiler_host import OURS, TICK, host_events, without_ours
from streamscope.emulator.profiler_result import Event, Result
from streamscope.profiles.events import NOT_FROM_A_GPU

_CPU, _CUDA = ProfilerActivity.CPU, ProfilerActivity.CUDA
_N_TICKS = 8
_PAUSE, _RESUME = ctypes.pythonapi.PyThreadState_EnterTracing, ctypes.pythonapi.PyThreadState_LeaveTracing
_this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_log, _hooks = DeviceLog(), ExitStack()


def _around(owner: Any, name: str, ours: Callable[..., Any], undo: ExitStack | None = None) -> None:
    """`ours` is called in its place, and gets it as its first argument."""
    plain = getattr(owner, name)
    setattr(owner, name, wraps(plain)(lambda *args, **kwargs: ours(plain, *args, **kwargs)))
    if undo:
        undo.callback(setattr, owner, name, plain)


class _Session:
    """One stretch of recording. Its hooks last only that long, so that no other launch pays for them."""

    def __init__(self, profile: Any) -> None:
        self._metadata: dict[str, str] = {}
        self._ticks: list[int] = []
        self._memory: list[Event] = []
        # For each activity, from when on it is recorded or not.
        self._switched = {_CPU: [(0, profile.use_cpu)], _CUDA: [(0, profile.use_device == "cuda")]}
        around = partial(_around, undo=_hooks)
        if profile.with_stack:  # or it would record a hundred of our Python calls for each operation
            around(operations, "_dispatch", partial(_tracing, _PAUSE, _RESUME))
            around(operations, "_observed", partial(_tracing, _RESUME, _PAUSE))
        around(operations, "_on_device", _marked)
        around(operations, "_pinned", _marked)
        around(operations, "_view", _view)
        around(Unobserved, "__enter__", _enter_marked)
        around(Unobserved, "__exit__", _leave_marked)
        if profile.profile_memory:
            around(DeviceMemory, "__init__", self._allocate)
            around(DeviceMemory, "__del__", self._free)
        around(torch.autograd, "_add_metadata_json", lambda _, key, text: self._metadata.update({key: text}))
        around(profiler, "_toggle_collection_dynamic", self._toggle)
        around(profiler, "_disable_profiler", self._stop)
        self._tick()
        _log.start()

    def _tick(self) -> None:
        """Notes moments on both clocks: the recorder's, and through an event, the profiler's."""
        for _ in range(_N_TICKS):
            with _RecordFunctionFast(TICK):
                self._ticks.append(gpu.recorder.now())

    def _allocate(self, plain: Any, memory: DeviceMemory, tensor: torch.Tensor, *args: Any) -> None:
        plain(memory, tensor, *args)
        address = torch._C.TensorBase.untyped_storage(tensor).data_ptr()
        self._memory.append(Event.of_memory(gpu.recorder.now(), memory.n_bytes, address, is_on_device=True))

    def _free(self, plain: Any, memory: DeviceMemory) -> None:
        plain(memory)
        self._memory.append(Event.of_memory(gpu.recorder.now(), -memory.n_bytes, 0, is_on_device=True))

    def _toggle(self, plain: Any, is_on: bool, activities: set[ProfilerActivity]) -> None:
        for activity in activities & self._switched.keys():
            was_asked_for = self._switched[activity][0][1]
            self._switched[activity].append((gpu.recorder.now(), is_on and was_asked_for))

    def _stop(self, plain: Any) -> Result:
        self._tick()
        _hooks.close()
        recorded, since = plain(), self._ticks[0]
        host = host_events(recorded)
        ticks = [each for each in host if each.name == TICK]
        clock = _clock([(ours, tick.end) for ours, tick in zip(self._ticks, ticks, strict=True)])
        added = [*_log.stop(since), *self._memory]
        for each in added:
            each.start, each.end = clock(each.start), clock(each.end)
            each.thread = each.thread or ticks[0].thread

        def is_wanted(event: Event) -> bool:
            changes = self._switched[_CUDA if event.correlation else _CPU]
            return bool(next(is_on for time, is_on in reversed(changes) if clock(time) <= event.start))

        events = link(without_ours(host, added))
        return Result(recorded, list(filter(is_wanted, events)), ticks[0].recorded, self._metadata)


def _clock(ticks: list[tuple[int, int]]) -> Callable[[int], int]:
    """From the recorder's time to the profiler's. Of each row of ticks, the least delayed one counts."""
    (first, early), (last, late) = (
        min(row, key=lambda tick: tick[1] - tick[0]) for row in (ticks[:_N_TICKS], ticks[_N_TICKS:])
    )
    return lambda time: early + (time - first) * (late - early) // (last - first)


def _tracing(before: Any, after: Any, plain: Any, *args: Any) -> Any:
    before(thread := ctypes.c_void_p(_this_thread()))
    try:
        return plain(*args)
    finally:
        after(thread)


def _marked(plain: Any, *args: Any, **kwargs: Any) -> Any:
    with _RecordFunctionFast(OURS):
        return plain(*args, **kwargs)


def _view(plain: Any, op: Any, arguments: Any, marks: list[Any]) -> Any:
    """Autograd detaches each result that it saves, which is an operation only because we have a mode."""
    is_ours = op is torch.ops.aten.detach.default or ("resize" in op.name() and marks[0])
    return (partial(_marked, plain) if is_ours else plain)(op, arguments, marks)


def _enter_marked(plain: Any, context: Any) -> None:
    context.marker = _RecordFunctionFast(OURS)
    context.marker.__enter__()
    plain(context)


def _leave_marked(plain: Any, context: Any, *error: Any) -> None:
    plain(context, *error)
    if marker := vars(context).pop("marker", None):  # another thread may have entered before the start
        marker.__exit__(*error)


def _prepare(plain: Any, profile: Any) -> None:
    """torch itself records only the host. We need that even if the script wants only the device."""
    _hooks.close()  # a new profiler ends one that still runs
    profile.profiler_kind, profile.kineto_activities = ProfilerState.KINETO, {_CPU}
    plain(profile)


def _start(plain: Any, profile: Any) -> None:
    plain(profile)
    if not gpu.is_forked:  # such a process has no device, and no recorder
        _Session(profile)


def _as_the_profilers(plain: Any, *args: Any) -> Any:
    with gpu.recorder.span(PROFILER, "operator"):
        return plain(*args)


def _only_wait(plain: Any, context: Any, *error: Any) -> Any:
    """Enters or leaves `emit_nvtx`, whose ranges only Nsight Systems would read."""
    if context.enabled:
        _as_the_profilers(torch.cuda.synchronize)
    return None if error else context


def _export(plain: Any, profile: Any, path: str, *_: Any, **__: Any) -> None:
    profile.kineto_results.save(path)


def _with_notice(plain: Any, *args: Any, **kwargs: Any) -> str:
    table = plain(*args, **kwargs)
    return table and f"{table}{NOT_FROM_A_GPU}\n"


def install() -> None:
    _log.follow(gpu.recorder)
    for module in (torch.autograd, profiler):
        _around(module, "_supported_activities", lambda plain: {_CPU, _CUDA})
    _around(profiler.profile, "_prepare_trace", _prepare)
    _around(profiler.profile, "_start_trace", _start)
    _around(profiler.profile, "__exit__", _as_the_profilers)
    _around(profiler.profile, "export_chrome_trace", _export)
    _around(profiler.EventList, "table", _with_notice)
    for name in ("__enter__", "__exit__"):
        _around(profiler.emit_nvtx, name, _only_wait)
