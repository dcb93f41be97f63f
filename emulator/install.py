"""Puts our `torch.cuda` in the place of torch's, for the rest of this process."""

import gc
import queue
import sys
import threading
from inspect import getattr_static
from typing import Any

import numpy as np
import torch
from torch.utils import _python_dispatch

from streamscope.emulator import (
    api,
    autocast,
    backward,
    compiling,
    functions,
    fused,
    legacy_types,
    loaders,
    not_supported,
    nvtx,
    operations,
    pauses,
    pinned_numpy,
    profiler,
    seeds,
    settings,
    storages,
    tensors,
    threads,
    torchscript,
    triton_hook,
)
from streamscope.emulator.gpu import gpu
from streamscope.emulator.import_hooks import before, when_imported
from streamscope.emulator.listener import Listener
from streamscope.emulator.memory import DeviceMemory
from streamscope.emulator.races import DEFAULT_STREAM
from streamscope.emulator.streams import OF_ANY_DEVICE, Stream
from streamscope.tracing.own_time import calibrate, own_time, timed
from streamscope.tracing.script_recorder import ScriptRecorder

# The worker needs the GIL for each operation, and would otherwise wait up to 5 ms for it.
_SWITCH_INTERVAL_S = 1e-4
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # a queue is many objects, which Python would search again and again
_KEYS_OF_BODIES = ("CUDA", "CompositeExplicitAutograd")


def install(recorder: ScriptRecorder, listener: Listener | None = None) -> None:
    torch.empty(1, device="meta").neg()  # the first use of `meta` takes a second, which no launch should
    gpu.start(recorder, listener)
    gpu.default_stream = Stream(_name=DEFAULT_STREAM)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    _replace(
        torch.cuda,
        api.TORCH_CUDA,
        [torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs, torch.cuda.profiler],
    )
    _replace(torch.accelerator, api.TORCH_ACCELERATOR, [])
    _replace(torch.cuda.nvtx, nvtx.NVTX, [])
    _take_methods(torch.Tensor, tensors.TensorMethods)
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.to)  # type: ignore[attr-defined]
    _take_methods(torch.UntypedStorage, storages.StorageMethods)
    torch.serialization.register_package(1, storages.saved_as, storages.loaded)
    _set(torch._C._nn, _parse_to=tensors.parse_to)
    _set(torch._C, _group_tensors_by_device_and_dtype=tensors.grouped_by_device)
    _set(torch, Generator=seeds.Generator, ctc_loss=functions.ctc_loss, **OF_ANY_DEVICE)
    _set(torch, set_default_tensor_type=legacy_types.set_default_tensor_type)
    _set(torch._C, _scatter=tensors.scatter, _gather=tensors.gather)
    torch.jit._builtins._register_builtin(functions.ctc_loss, "aten::ctc_loss")
    _set(torch.cuda, _initialized=True)  # or `checkpoint` would not restore the device's random numbers
    _set(torch.backends.cudnn, is_acceptable=lambda tensor: False, version=lambda: api.CUDNN_VERSION)
    _set(torch.backends.mps, is_available=lambda: False)  # or on a Mac, libraries would prefer it
    _set(torch.mps, is_available=lambda: False, device_count=lambda: 0)
    _set(torch.version, cuda=api.CUDA_VERSION)
    _set(torch._C, _get_accelerator=api.TORCH_ACCELERATOR["current_accelerator"])
    autocast.install()
    fused.install()
    when_imported("torch._dynamo.eval_frame", compiling.run_eagerly)
    when_imported("torch.nn.attention.flex_attention", compiling.replace_flex_attention)
    triton_hook.install()
    profiler.install()
    loaders.install()
    not_supported.install()
    _follow_other_readers()
    _follow_settings()
    _follow_threads()
    _follow_callbacks()
    _enter_modes()
    _follow_own_time()


def _set(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def _take_methods(theirs: type, ours: type) -> None:
    _set(
        theirs,
        **{name: each for name, each in vars(ours).items() if callable(each) or type(each) is property},
    )


def _replace(module: Any, ours: dict[str, Any], also_in: list[Any]) -> None:
    """Every other function and class of the module says that it is not supported."""
    for name in {*module.__all__, *ours}:
        theirs = getattr(module, name, None)
        is_error = isinstance(theirs, type) and issubclass(theirs, Exception)
        if name in ours or (callable(theirs) and not is_error and not name.endswith("Storage")):
            for owner in (module, *(each for each in also_in if hasattr(each, name))):
                setattr(owner, name, ours[name] if name in ours else not_supported.refusal(module, name))


def _follow_other_readers() -> None:
    """These get at a tensor's memory with no operation."""
    _set(torch, from_numpy=pinned_numpy.from_numpy)
    _set(np, **{name: pinned_numpy.converter(getattr(np, name)) for name in pinned_numpy.CONVERTERS})
    for owner in (torch, torch.utils.dlpack):
        _set(owner, to_dlpack=lambda tensor: torch._C._to_dlpack(tensors.as_exposed(tensor)))
    for code in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        _set(code, __call__=torchscript.calling(code.__call__))
    if hasattr(torch.jit, "load"):  # torch 2.16 has none
        _set(torch.jit, load=torchscript.loading(torch.jit.load))
    for name in ("save", "save_to_buffer"):
        before(torch._C.ScriptModule, name, lambda *_, **__: gpu.let_all_finish())


def _follow_settings() -> None:
    for owner, names in settings.SETTERS.items():
        for name in names.split():
            setattr(owner, name, gpu.running_at_once()(getattr(owner, name)))


def _follow_own_time() -> None:
    """Our two modes stop the script's stopwatch themselves. These are the other ways into our code."""
    for owner, names in (
        (gpu, "launch wait record make_wait let_all_finish tidy"),
        (torch.cuda, "synchronize"),
        (torch.Tensor, "to cuda cpu tolist __repr__"),
    ):
        _set(owner, **{name: timed(getattr(owner, name), is_own=False) for name in names.split()})
    before(DeviceMemory, "__del__", own_time.note_freeing)
    pauses.install()
    calibrate(torch.empty(0).dim)


def _enter_modes() -> None:
    torch.overrides._push_mode(functions.mode)
    _python_dispatch._push_mode(operations.mode)
    autocast.enter_thread()


def _follow_threads() -> None:
    """Each thread has modes and a clock of its own."""
    before(threading.Thread, "_bootstrap_inner", threads.begin)
    before(threading.Thread, "_bootstrap_inner", lambda thread: _enter_modes())
    _take_methods(threading.Thread, threads.ThreadMethods)
    _set(threading, Lock=threads.Lock, RLock=threads.RLock)
    _set(queue, SimpleQueue=threads.SimpleQueue)


def _follow_callbacks() -> None:
    """A function's mode is off inside it, and so would be off in `backward`, hooks and custom operations."""
    autograd: Any = torch.autograd
    run_backward, push_hooks = (
        autograd._engine_run_backward,
        torch._C._autograd._push_saved_tensors_default_hooks,
    )

    def as_script(function: Any) -> Any:
        return functions.as_script(timed(function, is_own=True))

    def on_our_streams(roots: Any, grad_tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with backward.running(roots, grad_tensors), functions.mode:
            return run_backward(roots, grad_tensors, *args, **kwargs)

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        is_body = library.ns != "aten" and (dispatch_key or library.dispatch_key) in _KEYS_OF_BODIES
        is_body = is_body and fn is not torch.library.fallthrough_kernel
        return plain_impl(library, op_name, as_script(fn) if is_body else fn, dispatch_key, **options)

    plain_impl: Any = torch.library.Library.impl
    _set(torch.library.Library, impl=impl)
    _set(autograd, _engine_run_backward=on_our_streams)
    _set(autograd.Function, apply=functions.noting_nodes(getattr_static(autograd.Function, "apply")))
    _set(
        torch._C._autograd,
        _push_saved_tensors_default_hooks=lambda *hooks: push_hooks(*map(as_script, hooks)),
    )
