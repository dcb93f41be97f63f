"""A Triton driver with no GPU behind it: kernels are specialized and compiled for real, then launched
into the double's streams."""

import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.cuda.targets import TARGETS
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label, Launch
from support.cuda_memory import gpu_of, kind_of

_active = None
_loaded = set()  # kept for good: a kernel that is freed later would ask the real driver to unload it


@cache
def _executor():
    device = CpuDevice(threads=1, checked=True)
    return device, device.stream()


class _Launcher:
    def __init__(self, source, metadata):
        self.source, self.metadata = source, metadata

    def __call__(self, x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *args):
        _active.compiled[self.metadata.hash] = self.metadata
        assert max(y, z) < 1 << 16, "a grid's second and third sizes stop at 65,535"
        with torch._C.DisableTorchFunction():
            self._check(args)
            gpus = {gpu_of(arg) for arg in args if isinstance(arg, torch.Tensor)} - {-1}
            assert gpus <= {_active.streams[stream].device.index}, "a pointer to another GPU's memory"
            device, cpu_stream = _executor()
            # Addresses and scalars are frozen here, as a launch or a capture freezes them.
            bound = device.bind(Launch(Label(self.source.name), self.source.fn, (x, y, z), args))
            memory = [weakref.ref(arg.untyped_storage()) for arg in args if isinstance(arg, torch.Tensor)]
        operation = replace(bound, keep_alive=None)

        def run():
            assert all(ref() is not None for ref in memory), "a kernel ran after its memory was freed"
            # Straight to the ring, since a mutant may have broken the waits of `Stream`.
            ring = cpu_stream.backend
            ring.launch(operation.executable)
            try:
                ring.synchronize()
            except RuntimeError as error:
                _executor.cache_clear()
                _active.fault = KernelFaultError(ring.diagnose(error)[0])

        _active.streams[stream].put(run)

    def _check(self, args):
        """A pre-bound launcher trusts that its arguments are those it was compiled for."""
        assert len(args) == len(self.source.fn.arg_names)
        for (i,), value in self.source.constants.items():
            assert args[i] == value, f"argument {i} was compiled as the constant {value}"
        for (i,), attributes in self.source.attrs.items():
            for _, divisor in attributes:
                assert (args[i].data_ptr() if isinstance(args[i], torch.Tensor) else args[i]) % divisor == 0
        for arg in args:
            assert not isinstance(arg, torch.Tensor) or kind_of(arg) != "pageable", "a pointer to host memory"


def _load_binary(name, cubin, shared, device):
    assert cubin.startswith(b"\x7fELF")
    return object(), object(), 0, 0, 1024


@contextmanager
def stub_driver(cuda):
    global _active
    _active = cuda
    stub = SimpleNamespace(
        get_current_device=lambda: cuda.capability,  # Triton caches by device, so each target gets its own
        get_current_stream=lambda device: cuda.current_stream().cuda_stream,
        get_current_target=lambda: GPUTarget("cuda", cuda.capability, 32),
        launcher_cls=_Launcher,
        utils=SimpleNamespace(
            load_binary=_load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": TARGETS[cuda.capability].shared_limit},
        ),
    )
    load = CompiledKernel._init_handles
    keeping = mock.patch.object(CompiledKernel, "_init_handles", lambda self: _loaded.add(self) or load(self))
    with mock.patch.object(driver, "_active", stub), keeping:
        yield
