"""Puts our `torch.cuda` in the place of torch's, for the rest of this process."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import numpy as np
import torch
import triton
from torch.utils import _python_dispatch

from streamscope.runtime import devices
from streamscope.runtime.torch_cuda import (
    api,
    backward,
    memory,
    operations,
    pinned_numpy,
    seeds,
    tensors,
    triton_driver,
)
from streamscope.runtime.torch_cuda.copies import moved, used_by_host
from streamscope.runtime.torch_cuda.gpu import gpu, unsupported
from streamscope.runtime.torch_cuda.memory import Unobserved
from streamscope.runtime.torch_cuda.races import DEFAULT_STREAM
from streamscope.runtime.torch_cuda.streams import Stream
from streamscope.tracing.script_recorder import ScriptRecorder

# The worker needs the GIL for each operation, and would otherwise wait up to 5 ms for it.
_SWITCH_INTERVAL_S = 1e-4
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # a queue is many objects, which Python would search again and again
_functions = tensors.Functions()


def install(recorder: ScriptRecorder) -> None:
    torch.empty(1, device="meta").neg()  # the first use of `meta` takes a second, which no launch should
    gpu.start(recorder)
    gpu.default_stream = Stream(_name=DEFAULT_STREAM)
    devices.stand_in_tracer = recorder
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    os.register_at_fork(after_in_child=lambda: setattr(gpu, "is_forked", True))

    _replace(
        torch.cuda,
        api.TORCH_CUDA,
        [torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs],
    )
    _replace(torch.accelerator, api.TORCH_ACCELERATOR, [])
    _replace(torch.cuda.nvtx, {**api.NVTX, "range": torch.cuda.nvtx.range}, [])
    for name, method in vars(tensors.TensorMethods).items():
        if callable(method) or isinstance(method, property):
            setattr(torch.Tensor, name, method)
    _set(torch._C._nn, _parse_to=tensors.parse_to)
    _set(torch._C, _group_tensors_by_device_and_dtype=tensors.grouped_by_device)
    _set(torch, Generator=seeds.Generator, from_numpy=pinned_numpy.from_numpy)
    _before(np, "array", pinned_numpy.before_np_array)
    _set(torch.cuda, _initialized=True)  # or `checkpoint` would not restore the device's random numbers
    _set(torch.backends.cudnn, is_acceptable=lambda tensor: False)
    _set(triton.JITFunction, run=triton_driver.run)
    triton.runtime.driver.set_active(triton_driver.Driver())
    _refuse_what_would_differ()
    _follow_storages()
    _follow_threads_and_autograd()
    _enter_modes()


def _set(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def _replace(module: Any, ours: dict[str, Any], also_in: list[Any]) -> None:
    """Every other function and class of the module says that it is not supported."""
    for name in {*module.__all__, *ours}:
        theirs = getattr(module, name, None)
        is_error = isinstance(theirs, type) and issubclass(theirs, Exception)
        if name in ours or (callable(theirs) and not is_error and not name.endswith("Storage")):
            for owner in (module, *(each for each in also_in if hasattr(each, name))):
                setattr(
                    owner, name, ours[name] if name in ours else _refusal(f"{module.__name__}.{name}", theirs)
                )


def _refusal(name: str, theirs: Any) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(name)

    if not isinstance(theirs, type):
        return refuse
    # A class stays one, for annotations and `isinstance`.
    return _RefusedClass(theirs.__name__, (), {"__init__": refuse, "__module__": theirs.__module__})


class _RefusedClass(type):
    def __instancecheck__(cls, value: object) -> bool:
        """For `torch.cuda.FloatTensor` and the like."""
        return isinstance(value, torch.Tensor) and value.type() == f"{cls.__module__}.{cls.__name__}"


def _before(owner: Any, name: str, check: Callable[..., None]) -> None:
    plain = getattr(owner, name)

    @wraps(plain)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return plain(*args, **kwargs)

    setattr(owner, name, checked)


def _refuse_what_would_differ() -> None:
    """These would run, since our tensors are the CPU's to torch, but would not do what they do on a GPU."""

    def autocast(context: Any) -> None:
        if context.device == "cuda" and context._enabled:
            raise unsupported("autocast")

    def profile(profiler: Any) -> None:
        if torch.profiler.ProfilerActivity.CUDA in profiler.activities:
            raise unsupported("torch.profiler's CUDA activity")

    def in_place(tensor: torch.Tensor, *_: Any) -> None:
        if memory.is_on_device(tensor):
            raise TypeError("apply_ and map_ are only implemented on CPU tensors")

    def compile(model: Any = None, **options: Any) -> Any:
        if isinstance(model, torch.nn.Module):
            raise unsupported("torch.compile")
        # Libraries compile functions as they are imported, and may never call them.
        return (
            compile if model is None else model if options.get("disable") else _refusal("torch.compile", None)
        )

    _before(torch.autocast, "__enter__", autocast)
    _before(torch.profiler.profile, "start", profile)
    for name in ("apply_", "map_", "map2_"):
        _before(torch.Tensor, name, in_place)
    _set(torch, compile=compile)
    for name in ("Stream", "Event"):
        setattr(torch, name, _refusal(f"torch.{name}, unlike torch.cuda.{name},", getattr(torch, name)))
    _set(torch.nn.DataParallel, __init__=_refusal("DataParallel", None))


def _follow_storages() -> None:
    """`torch.save`, `torch.load` and `copy.deepcopy` work on storages, and not on tensors."""
    plain_clone: Any = torch.UntypedStorage.clone

    def as_bytes(storage: Any) -> torch.Tensor:
        with Unobserved():
            return torch.empty(0, dtype=torch.uint8).set_(storage)

    def saved_as(storage: Any) -> str | None:
        tensor = as_bytes(storage)
        with Unobserved():
            if not memory.is_on_device(tensor):
                used_by_host("torch.save", tensor, memory.allocation_of(tensor))
                return None
            moved(tensor, to_device=False)  # the wait
        return "cuda:0"

    def loaded(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        with Unobserved():
            return moved(
                as_bytes(storage), to_device=memory.is_cuda(torch.device(location))
            ).untyped_storage()

    def clone(storage: Any) -> Any:
        tensor = as_bytes(storage) if storage.device.type == "cpu" else None
        return (
            tensor.clone().untyped_storage()
            if tensor is not None and memory.is_on_device(tensor)
            else plain_clone(storage)
        )

    torch.serialization.register_package(1, saved_as, loaded)
    _set(torch.UntypedStorage, clone=clone)


def _enter_modes(*_: object) -> None:
    torch.overrides._push_mode(_functions)
    _python_dispatch._push_mode(operations.mode)


def _follow_threads_and_autograd() -> None:
    """Each thread has modes of its own. And a function's mode is off inside it, which `backward` is too."""
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def on_our_streams(*args: Any, **kwargs: Any) -> Any:
        with _functions, backward.running():
            return run_backward(*args, **kwargs)

    _set(torch.autograd, _engine_run_backward=on_our_streams)
    _before(threading.Thread, "_bootstrap_inner", _enter_modes)
