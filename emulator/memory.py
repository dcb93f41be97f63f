"""Where a tensor is. Its storage has a mark if it is on the device or pinned, and none if it is pageable."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from streamscope.common.units import size
from streamscope.emulator import memory_stats
from streamscope.emulator.gpu import gpu
from streamscope.emulator.pages import LARGE, SHOWS_TOUCHES, Window, give_back, new_pages
from streamscope.emulator.queues import Queue
from streamscope.emulator.races import Access, History, Mode, Turn, joined, next_moment
from streamscope.emulator.regions import region_of, view_of
from streamscope.tracing.script_lines import Spot

CUDA = torch.device("cuda", 0)
_MOST_OPERANDS = 16
_MOST_SHARED = 8192  # Linux allows a process 65,530 mappings
_UNTOUCHED_PAGES_COUNT = sys.platform == "win32"  # against the system's limit on memory
_storage_of = torch._C.TensorBase.untyped_storage


class Unobserved(AbstractContextManager[None]):
    """Inside this, torch's functions and operations are the plain ones."""

    def __enter__(self) -> None:
        self._guards: tuple[Any, Any] = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in self._guards:
            guard.__exit__(None, None, None)


class Operand(NamedTuple):
    """A tensor as it is at a launch, whatever the script does to its shape or storage afterwards."""

    view: torch.Tensor  # for the worker
    layout: tuple[Any, ...]
    reads: Access | None = None  # None for pageable memory, which no queued work shares with the host
    writes: Access | None = None


class Allocation:
    """The mark. It lives as long as the script holds the memory, since queued work holds only `backing`."""

    is_on_device: bool
    home: Queue | None = None  # the stream to which torch gives the memory back

    def __init__(self, plain: torch.Tensor, backing: torch.UntypedStorage | None) -> None:
        self.backing = backing
        self.operands: dict[tuple[Any, ...], Operand] = {}  # making one is a good part of a launch's cost
        self.history = History(partial(_described, plain.dtype, plain.shape, gpu.recorder.lines.spot()))

    def remember(self, key: tuple[Any, ...], operand: Operand) -> None:
        # A view of the script's own storage would keep that alive for ever.
        if self.backing is not None and len(self.operands) < _MOST_OPERANDS:
            self.operands[key] = operand

    def access(self, tensor: torch.Tensor, mode: Mode) -> Access:
        return Access(self.history, mode, region_of(tensor))


class DeviceMemory(Allocation):
    is_on_device = True
    shared_with: Queue | None = None  # the last stream to use it, other than its home
    graph = 0  # the number of the capture in which it was made
    weights = 0  # its number in `OpInfo`, once a product has read it as a parameter
    is_exposed = False  # the script has its address
    _note_freed = staticmethod(memory_stats.note_freed)  # as Python ends, a module's names may be gone

    def __init__(self, plain: torch.Tensor, backing: torch.UntypedStorage | None) -> None:
        super().__init__(plain, backing)
        self.recorded_streams: set[int] = set()
        self._n_requested = _storage_of(plain).nbytes()
        self.n_bytes = memory_stats.note_allocated(self._n_requested)
        if not gpu.captures:
            self.home = gpu.current
            self.history.pool = self.home.order.number, self.n_bytes <= memory_stats.LARGEST_SMALL_BLOCK
        elif capture := gpu.captures.get(gpu.current):
            self.graph = capture.number

    def note_empty(self) -> None:
        """Nothing is queued to fill it. So its memory's last user may come after its own first."""
        for freed in reversed(list(self.home.freed)) if self.home else []:
            if (old := freed[1]).pool == self.history.pool and freed[0] >= self.n_bytes:
                self.history.before = History(old.describe, uses=old.uses)
                return

    def __del__(self) -> None:
        self._note_freed(self._n_requested)
        if self.is_exposed:  # a queued kernel may have been given only that
            for queue in gpu.queues:
                queue.keep_until_done(self.backing)
        self.history.is_freed = True
        if self.home:
            self.home.freed.append((self.n_bytes, self.history))
            if _UNTOUCHED_PAGES_COUNT and self.n_bytes > LARGE:
                self.home.note_held(self.home.order.n_ops, self.n_bytes)
        elif self.n_bytes > LARGE and self.backing is not None and not self.is_exposed:
            # Only the graph that made it fills it again in each replay, so only that one may drop it.
            for capture in {each for each in gpu.captures.values() if each.number == self.graph}:
                capture.freed.append(partial(give_back, self.backing))
        if self.shared_with and self.home and any(place := gpu.recorder.lines.locate()):
            self.shared_with.note_held(self.shared_with.order.n_ops, self.n_bytes)
            clock = joined(self.home.order.clock_at_end(), gpu.host_clock)
            turn = Turn("", place[0], gpu.recorder.now(), clock, stream_name=self.home.name, library=place[1])
            gpu.check_later(
                partial(gpu.checker.note_freeing, turn, self.history, next_moment(), self.recorded_streams)
            )


class PinnedMemory(Allocation):
    is_on_device = False
    n_alive = 0

    def __init__(self, plain: torch.Tensor, backing: torch.UntypedStorage) -> None:
        super().__init__(plain, backing)
        self.address, self.n_bytes = backing.data_ptr(), backing.nbytes()
        self._last_uses: dict[Queue, int] = {}
        self._window: Window | None = None
        PinnedMemory.n_alive += 1

    def __del__(self) -> None:
        type(self).n_alive -= 1
        for queue, n_ops in self._last_uses.items():
            queue.note_held(n_ops, self.n_bytes)

    def exposed_address(self) -> int:
        """For NumPy, and all other code whose reads and writes we may not see."""
        self._window = self._window or Window(self.address, self.n_bytes)
        gpu.windows[self.history] = self._window, self._last_uses
        return self._window.address

    def forget_touches(self) -> None:
        """We know what touched the window."""
        if self._window:
            self._window.take_touched()

    def before_launch(self) -> None:
        """Of an operation that uses it."""
        self._last_uses[gpu.current] = gpu.current.order.n_ops + 1
        if self._window:
            gpu.look_at_window(self.history, self._window)
            self.exposed_address()


def _described(dtype: torch.dtype, shape: torch.Size, made: Spot | None) -> str:
    kind = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
    if not made:
        return f"the tensor ({kind})"
    names = " or ".join(f"`{name.removesuffix('[]')}`" for name in made.assigned_names())
    if made.moves_module:
        names = f"a parameter or buffer of {names or 'the module'}"
    return f"{names or 'the tensor'} ({kind}, made at {made.line})"


# Inside one of its functions, torch makes a tensor "where the argument is", which to torch is the CPU. Such a
# tensor has this mark in place of an allocation, and moves to the device if it is ever used there.
UNDECIDED: Any = object()


def mark_of(tensor: torch.Tensor) -> Any:
    try:
        return _storage_of(tensor).__dict__.get("streamscope")
    except (NotImplementedError, RuntimeError):  # it is sparse, or a wrapper
        is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)  # as inside `vmap`
        return mark_of(torch._C._functorch.get_unwrapped(tensor)) if is_wrapper else None


def set_mark(tensor: torch.Tensor, mark: Any) -> None:
    _storage_of(tensor).__dict__["streamscope"] = mark


def allocation_of(tensor: torch.Tensor) -> Any:
    """A `DeviceMemory`, a `PinnedMemory` or None."""
    with torch._C.DisableTorchFunction():
        mark = mark_of(tensor)
    return None if mark is UNDECIDED else mark


def is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(allocation_of(value)) is DeviceMemory


def is_pinned(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(allocation_of(value)) is PinnedMemory


def is_cuda(device: torch.device) -> bool:
    if device.type == "cuda" and device.index:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


# The rest is for use where torch is unobserved.


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, *, is_shared: bool = False
) -> torch.Tensor:
    """Malloc keeps what is freed, so a long queue of large results would take the memory of them all."""
    n_bytes = view_of(0, shape, strides, dtype.itemsize).bounds[1]
    if n_bytes < (1 if is_shared else LARGE):
        return torch.empty_strided(shape, strides, dtype=dtype)
    try:
        return torch.frombuffer(new_pages(n_bytes, is_shared=is_shared), dtype=dtype).as_strided(
            shape, strides
        )
    except (OSError, OverflowError):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size(n_bytes)}.") from None


def empty_on_device(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return _marked(allocate(shape, strides, dtype), DeviceMemory)


def empty_pinned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    is_shared = SHOWS_TOUCHES and PinnedMemory.n_alive < _MOST_SHARED  # a window needs that
    return _marked(allocate(shape, strides, dtype, is_shared=is_shared), PinnedMemory)


def like(empty: Callable[..., torch.Tensor], tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    """`torch.empty_like`, with one of the three above."""
    layout = torch.empty_like(tensor, device="meta", **options)
    return empty(layout.shape, layout.stride(), layout.dtype)


def on_device(plain: torch.Tensor) -> torch.Tensor:
    return _marked(plain, DeviceMemory)


def _marked(plain: torch.Tensor, kind: type[DeviceMemory | PinnedMemory]) -> torch.Tensor:
    """The script's tensor for this memory. Its storage is a second one, over the same bytes."""
    backing = _storage_of(plain)
    storage = backing[:] if backing.nbytes() else torch.UntypedStorage(0)
    storage.__dict__["streamscope"] = allocation = kind(plain, backing)
    operand(plain, allocation, plain)
    return _same_view(plain, storage)


def adopt(tensor: torch.Tensor) -> Allocation:
    set_mark(tensor, allocation := DeviceMemory(tensor, None))
    return allocation


def operand(tensor: torch.Tensor, allocation: Any, view: torch.Tensor | None = None) -> Operand:
    layout = tensor.size(), tensor.stride(), tensor.dtype
    if allocation is None:
        return Operand(_same_view(tensor, _storage_of(tensor)), layout)
    if allocation.home and allocation.home is not gpu.current:
        allocation.shared_with = gpu.current
    if allocation.home and gpu.captures and (capture := gpu.captures.get(gpu.current)):
        capture.inputs[allocation.history] = gpu.recorder.lines.locate()[0]
    key = layout, tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    known: Operand | None = allocation.operands.get(key)
    if known is None:
        history, backing, region = allocation.history, allocation.backing, region_of(tensor)
        if view is None:
            storage = _storage_of(tensor) if backing is None else backing
            if tensor.numel() and region.bounds[1] > storage.nbytes():
                raise RuntimeError(f"{history.describe()} does not fit its storage, which was resized")
            view = _same_view(tensor, storage)
        known = Operand(view, layout, Access(history, "reads", region), Access(history, "writes", region))
        allocation.remember(key, known)
    return known


def _same_view(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(
        storage, tensor.storage_offset(), tensor.size(), tensor.stride()
    )
    if tensor.is_conj():
        view = view.conj()
    return torch._neg_view(view) if tensor.is_neg() else view
