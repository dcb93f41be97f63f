"""The host buffer that results are copied into, and a witness of what each read of it really got."""

from collections import deque
from typing import Any, NamedTuple

import torch

from streamscope.runtime.device import Device
from streamscope.runtime.stream import Event, Stream
from streamscope.tracing.records import Freshness, Read


class _Copy(NamedTuple):
    position: int  # of the token that these results lead to
    may_start: Event
    is_done: Event


class ResultBuffer:
    def __init__(
        self, device: Device[Any], name: str, width: int, copy_mode: str, dtype: torch.dtype = torch.float32
    ) -> None:
        self._device, self._name, self._copy_mode = device, name, copy_mode
        self._host = device.host_buffer((1, width), dtype, pinned=copy_mode != "pageable")
        self._unseen: deque[_Copy] = deque()  # copies that no read has yet found finished
        self._position_held: int | None = None

    def reserve(self, n_rows: int) -> None:
        """A copy that is still queued keeps the old memory alive."""
        old = self._host
        if n_rows > len(old.tensor):
            shape = (n_rows, old.tensor.shape[1])
            self._host = self._device.host_buffer(shape, old.tensor.dtype, pinned=old.pinned)
            self._unseen.clear()
            self._position_held = None

    def enqueue_copy(self, stream: Stream[Any], first_row: int, rows: torch.Tensor, position: int) -> None:
        may_start = stream.record() if self._device.tracer.is_recording else None
        to = self._host[first_row : first_row + len(rows)]
        # The stream runs in order, so this starts only when the last kernel is done.
        stream.copy(self._name, to, rows, blocking=self._copy_mode == "blocking")
        if may_start:
            self._unseen.append(_Copy(position, may_start, stream.record()))

    def read(self, rows: int | slice) -> torch.Tensor:
        """Whatever is there now. Waiting for the copy is the caller's business."""
        while self._unseen and self._unseen[0].is_done.query():
            self._position_held = self._unseen.popleft().position
        tracer = self._device.tracer
        time = tracer.now()
        # Through NumPy: torch would copy on its thread pool, which then spins on the cores that `cpu` needs.
        values = torch.from_numpy(self._host.tensor.numpy()[rows].copy())
        if tracer.is_recording:
            tracer.emit(Read(time, *self._what_was_read()))
        return values

    def _what_was_read(self) -> tuple[Freshness, int | None]:
        """By asking events, which never waits."""
        if not self._unseen:
            return "fresh", self._position_held
        if self._unseen[0].may_start.query():  # it had not finished before the read, and had begun by its end
            return "torn", self._unseen[0].position
        return ("empty" if self._position_held is None else "stale"), self._position_held
