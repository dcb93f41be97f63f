"""Copies between the host and the device, and which of them make the host wait."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from streamscope.emulator import memory
from streamscope.emulator.gpu import gpu
from streamscope.emulator.memory import Allocation, Unobserved, allocation_of, operand
from streamscope.emulator.queues import Work
from streamscope.emulator.regions import region_of
from streamscope.tracing.known_callers import operator_inside
from streamscope.tracing.records import CallKind, OpInfo

_MISSING_PIN = (
    "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. "
    "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True."
)
_uploaded = WeakSet[Allocation]()  # pinned memory. If it comes again, the host may be refilling it


@contextmanager
def called(name: str) -> Iterator[None]:
    """Names the waits inside after what the script called."""
    outer = gpu.thread.call_name
    gpu.thread.call_name = outer or name
    try:
        yield
    finally:
        gpu.thread.call_name = outer


def call_name(otherwise: str) -> str:
    """What the script called, such as Tensor.item."""
    if gpu.thread.call_name or gpu.thread.call is None:
        return gpu.thread.call_name or otherwise
    function = gpu.thread.call.function
    name = getattr(function, "__name__", otherwise)
    return f"Tensor.{name}" if getattr(function, "__qualname__", "").startswith("Tensor") else f"torch.{name}"


def copy(
    to: torch.Tensor, source: torch.Tensor, *, non_blocking: bool, operator: str = "aten::copy_"
) -> None:
    """One side is on the device, and the other on the host. torch must be unobserved."""
    if to.shape != source.shape:
        source.expand(to.shape)  # which raises if they do not fit
    if not to.numel():
        return
    destination, origin = allocation_of(to), allocation_of(source)
    is_upload = destination is not None and destination.is_on_device
    host, host_allocation = (source, origin) if is_upload else (to, destination)
    # The device copies whole blocks. If the host's side is not one, torch goes through pageable memory.
    is_one_block = host.shape == to.shape and (
        host.is_contiguous() or (to.stride() == source.stride() and region_of(host).run_length == host.nbytes)
    )
    # For `item()`, torch has a few pinned bytes of its own.
    is_direct = (host_allocation is not None and is_one_block) or operator == "aten::item"
    blocks = not non_blocking or not (is_direct or is_upload)
    name, queue = call_name(operator), gpu.current
    if queue in gpu.captures and not is_direct and operator == "aten::copy_":
        raise RuntimeError(_MISSING_PIN)
    if blocks:
        gpu.allow_wait(queue, is_flagged=not non_blocking)

    def prepare() -> list[Work]:
        written, read = operand(to, destination), operand(source, origin)
        values, accesses = read.view, [written.writes, read.reads]
        if is_upload and not is_direct:  # it is read by the time that the call returns
            used_by_host(name, source, origin)
            values, accesses = (
                values if blocks else memory.like(memory.allocate, values).copy_(values),
                [written.writes],
            )
        info = OpInfo(
            "upload" if is_upload else "download",
            "",
            bytes=to.nbytes,
            memory="pinned" if is_direct else "pageable",
        )
        work = Work(info, list(filter(None, accesses)), partial(written.view.copy_, values))
        work.before_launch = host_allocation.before_launch if host_allocation else None
        work.n_held_bytes = source.nbytes if is_upload and not (is_direct or blocks) else 0
        return [work]

    gpu.launch(name, prepare)
    if blocks:
        if operator == "upload" and not source.dim() and name == "Tensor.__setitem__":
            operator = "set a number"
        elif operator == "aten::copy_" and is_upload and origin in _uploaded:
            operator = "reused buffer"
        kind: CallKind = "wait" if is_direct or is_upload else "pageable copy"
        gpu.wait(name, [queue.mark()], kind, _known_caller() or operator)
    if is_upload and origin:
        _uploaded.add(origin)


def _known_caller() -> str:
    """Such as torch.save. A wait has only one line of a library, and other libraries may lie around it."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(filter(None, (operator_inside(code.co_name, code.co_filename) for code in codes)), "")


def moved(
    source: torch.Tensor,
    *,
    to_device: bool,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    operator: str = "aten::copy_",
) -> torch.Tensor:
    """A new tensor on the other side. One on the host is pinned if the copy is not to block, as in torch."""
    empty = memory.empty_on_device if to_device else memory.empty_pinned if non_blocking else _empty_pageable
    result = memory.like(empty, source, dtype=dtype, memory_format=memory_format or torch.preserve_format)
    copy(result, source, non_blocking=non_blocking, operator=operator)
    return result


def _empty_pageable(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype)


class _ToSide(torch.autograd.Function):
    """`moved`, for autograd. It is `backward.py` that takes the gradient back to the other side."""

    @staticmethod
    def forward(source: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        with Unobserved():
            return move(source.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.move = inputs[1]

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> Any:
        return _apply(tangent, ctx.move)

    @staticmethod
    def vmap(info: Any, axes: Any, source: torch.Tensor, move: Any) -> Any:
        return _apply(source, move), axes[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def _apply(source: torch.Tensor, move: Any) -> Any:
    return _ToSide.apply(source, move)  # type: ignore[no-untyped-call]


def to_side(source: torch.Tensor, options: dict[str, Any]) -> Any:
    return _apply(source, partial(moved, **options))


def read_values(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """A tensor of the host with the same values, which the host now reads."""
    with Unobserved(), called(name):
        if memory.is_on_device(tensor):
            return moved(tensor, to_device=False, operator="read")
        used_by_host(name, tensor, allocation_of(tensor))
        return tensor


def used_by_host(name: str, tensor: torch.Tensor, allocation: Allocation | None) -> None:
    if allocation:
        gpu.used_by_host(name, [allocation.access(tensor, "reads")])
