"""Triton's own way to launch, `kernel[grid](...)`, on a machine with or without a GPU.

Every such launch goes through `JITFunction.run`, which needs a GPU. This file replaces it: to run
the launch on the `cpu` device, or to keep it as a `Launch` for later.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from inspect import Parameter
from typing import Any

import torch
import triton
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime.autotuner import Autotuner

from streamscope.compiler.compile_errors import readable_compile_errors
from streamscope.compiler.frontend import type_of
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.interpreter.device import triton_is_interpreting
from streamscope.runtime.launch import Label, Launch

_GPU_OPTIONS = {option.name for option in fields(CUDAOptions)}  # num_warps and the like


def enable_plain_launches(*, checked: bool = True) -> torch.device:
    """Make `kernel[grid](...)` work in this process, and return the device to put tensors on.

    With a GPU, or under TRITON_INTERPRET=1, Triton is left as it is. Otherwise kernels are compiled for
    the `cpu` device, where `checked` tests every access against its tensor's extent. Turn it off to time.
    """
    if torch.cuda.is_available():
        return torch.device("cuda")
    if not triton_is_interpreting():
        _redirect(_CpuLauncher(checked))
    return torch.device("cpu")


@contextmanager
def captured_launches() -> Iterator[list[Launch]]:
    """Inside this block, `kernel[grid](...)` runs nothing, and adds to the list instead."""
    launches: list[Launch] = []
    run, bench = triton.JITFunction.run, Autotuner._bench
    _redirect(launches.append)
    try:
        yield launches
    finally:
        triton.JITFunction.run, Autotuner._bench = run, bench


class _CpuLauncher:
    def __init__(self, checked: bool) -> None:
        self._device = CpuDevice(checked=checked)
        self._stream = self._device.stream()

    def __call__(self, launch: Launch) -> None:
        # On a GPU, torch's own work queues up behind the kernel. Here it does not, so the launch waits.
        with readable_compile_errors(launch.kernel):
            self._stream.enqueue(self._device.bind(launch))
        try:
            self._stream.synchronize()
        except KernelFaultError:
            self._stream = self._device.stream()  # a stream that has faulted runs nothing more
            raise


def _redirect(receive: Callable[[Launch], None]) -> None:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        if not warmup and (launch := describe_launch(kernel, grid, args, keywords)):
            receive(launch)

    triton.JITFunction.run = run
    Autotuner._bench = lambda *_, **__: [0.0]  # its timer needs a GPU; in a tie the first config wins


def describe_launch(kernel: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Launch | None:
    """None for a grid with no programs, which a GPU skips too."""
    name = kernel.__name__
    options = {key: keywords.pop(key) for key in _GPU_OPTIONS.intersection(keywords) - {*kernel.arg_names}}
    try:
        bound = kernel.signature.bind(*args, **keywords)
    except TypeError as error:
        raise ValueError(f"{name}({', '.join(kernel.arg_names)}): {error}") from None
    bound.apply_defaults()
    values = dict(bound.arguments)

    for parameter in kernel.params:  # now, so that a bad argument is refused at the caller's line
        type_of(kernel, parameter, values[parameter.name])
    sizes = _grid_sizes(name, grid(values) if callable(grid) else grid)
    if 0 in sizes:
        return None
    constants: dict[str, Any] = {}  # those at the end go by name, and so does a parameter after a `*`
    for parameter in reversed(kernel.params):
        is_keyword_only = kernel.signature.parameters[parameter.name].kind is Parameter.KEYWORD_ONLY
        if not (parameter.is_constexpr or is_keyword_only):
            break
        constants = {parameter.name: bound.arguments.pop(parameter.name), **constants}
    return Launch(
        Label(name),
        kernel,
        sizes,
        args=bound.args,
        constants=constants,
        num_warps=options.get("num_warps") or CUDAOptions.num_warps,
        num_stages=options.get("num_stages") or CUDAOptions.num_stages,
    )


def _grid_sizes(kernel: str, grid: Any) -> tuple[int, ...]:
    try:
        return tuple(operator.index(size) for size in grid)
    except TypeError:
        raise ValueError(
            f"{kernel}: a grid is a tuple of whole numbers, such as (triton.cdiv(n, BLOCK),), not {grid!r}"
        ) from None
