"""Host memory for the batches in flight.

A copy touches its host buffer when it runs, which may be long after `decode` has returned. If the next
`decode` wrote its tokens into the same buffer, the first batch would be computed from the second's
tokens. So each batch gets a slot, and an event says when the device has finished with it.
"""

from typing import Any

import torch

from streamscope.runtime.device import Device
from streamscope.runtime.operations import HostBuffer
from streamscope.runtime.stream import Event

_SLOTS = 4  # as llama.cpp keeps for pipeline parallelism


class Slot:
    def __init__(self, device: Device[Any], n_inputs: int) -> None:
        self._inputs = device.host_buffer((n_inputs,), torch.int32)
        self.guard: Event | None = None

    def write_inputs(self, offset: int, values: list[int]) -> HostBuffer:
        part = self._inputs[offset : offset + len(values)]
        part.tensor.numpy()[:] = values
        return part


class Slots:
    def __init__(self, device: Device[Any], n_inputs: int) -> None:
        self._by_last_use = [Slot(device, n_inputs) for _ in range(_SLOTS)]

    def acquire(self) -> Slot:
        """The slot that has been idle longest. Waits if the device is still that far behind."""
        slot = self._by_last_use[0]
        if slot.guard and not slot.guard.query():
            slot.guard.synchronize()
        self._by_last_use.append(self._by_last_use.pop(0))
        return slot
