"""The host's side of the copies: the memory that tokens are uploaded from, and that results arrive in.

A copy touches its host buffer when it runs, which may be long after `decode` has returned.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from streamscope.llama.loop_trace import LoopTrace
from streamscope.runtime.device import Device
from streamscope.runtime.operations import HostBuffer
from streamscope.runtime.stream import Event, Stream
from streamscope.tracing.freshness import FreshnessLog

_SLOTS = 4  # as llama.cpp keeps for pipeline parallelism


class Slot:
    """Pinned memory for the tokens of one batch."""

    def __init__(self, device: Device, size: int) -> None:
        self._memory = device.host_buffer((size,), torch.int32).tensor
        self.n_used = 0
        self.done: Event | None = None  # complete once the batch has run

    def write(self, values: list[int]) -> HostBuffer:
        part = self._memory[self.n_used : self.n_used + len(values)]
        part.numpy()[:] = values
        self.n_used += len(values)
        return HostBuffer(part, pinned=True)


class Slots:
    """Each batch in flight has a slot. With a single one, the next `decode` could overwrite tokens that the
    device has not yet copied."""

    def __init__(self, device: Device, size: int) -> None:
        self._by_last_use = [Slot(device, size) for _ in range(_SLOTS)]
        self._was_cut_short = False

    @contextmanager
    def borrow(self, stream: Stream, synchronize: Callable[[], None]) -> Iterator[Slot]:
        """The slot that has been idle longest, for a batch that ends on this stream."""
        if self._was_cut_short:  # as by ctrl+c. That batch has no event, so wait for everything
            synchronize()
        slot = self._by_last_use[0]
        if slot.done and not slot.done.query():  # the host is as far ahead as it can get
            slot.done.synchronize()
        self._by_last_use = [*self._by_last_use[1:], slot]
        slot.n_used, self._was_cut_short = 0, True
        yield slot
        slot.done = stream.record()
        self._was_cut_short = False

    @property
    def is_busy(self) -> bool:
        """Whether the last batch may still be queued or running."""
        done = self._by_last_use[-1].done
        return self._was_cut_short or (done is not None and not done.query())


class ResultBuffer:
    """Rows of host memory that logits or embeddings are copied into, batch after batch."""

    def __init__(
        self, device: Device, name: str, shape: tuple[int, int], copy: str, trace: LoopTrace | None = None
    ) -> None:
        self._device, self._name, self._copy, self._trace = device, name, copy, trace
        self._allocate(shape)

    def _allocate(self, shape: tuple[int, int]) -> None:
        self._host = self._device.host_buffer(shape, torch.float32, pinned=self._copy != "pageable")
        self._freshness = FreshnessLog(self._device.tracer) if self._device.tracer.is_recording else None

    def reserve(self, n_rows: int) -> None:
        if n_rows > len(self._host.tensor):  # a copy that is still queued keeps the old memory alive
            self._allocate((n_rows, self._host.tensor.shape[1]))

    def download(self, stream: Stream, rows: torch.Tensor, first_row: int, position: int) -> None:
        """Queue the copy. The stream runs in order, so it starts only when the last kernel is done."""
        to = HostBuffer(self._host.tensor[first_row : first_row + len(rows)], self._host.pinned)
        with self._freshness.copying(stream.record, position) if self._freshness else nullcontext():
            stream.copy(self._name, to, rows, blocking=self._copy == "blocking")

    def read(self, rows: int | slice) -> torch.Tensor:
        """Whatever is there now. It is the caller who must wait for the copy."""
        with self._freshness.reading() if self._freshness else nullcontext():
            # Through NumPy: torch would copy on its thread pool, which then spins on the device's cores.
            values = torch.from_numpy(self._host.tensor.numpy()[rows].copy())
        if self._trace:
            self._trace.read(values)
        return values
