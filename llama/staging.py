"""Host memory for the batches in flight.

A copy touches its host buffer when it runs, which may be long after `decode` has returned. If the next
`decode` wrote its tokens into the same buffer, the first batch would be computed from the second's
tokens. So each batch gets a slot, and an event says when the stream has finished with it.
"""

from typing import Any

import torch

from streamscope.runtime.interface import Device, Event, HostBuffer

_SLOTS = 4  # as llama.cpp keeps for pipeline parallelism


class Slot:
    def __init__(self, device: Device[Any], n_inputs: int, output_width: int) -> None:
        self._device = device
        self._inputs = device.host_buffer((n_inputs,), torch.int32)
        self.outputs = device.host_buffer((1, output_width), torch.float32)
        self.guard: Event | None = None

    def write_inputs(self, offset: int, values: list[int]) -> HostBuffer:
        part = self._inputs[offset : offset + len(values)]
        part.tensor.numpy()[:] = values
        return part

    def reserve_outputs(self, n_rows: int) -> None:
        held, width = self.outputs.tensor.shape
        if n_rows > held:
            self.outputs = self._device.host_buffer((n_rows, width), torch.float32)


class Slots:
    def __init__(self, device: Device[Any], n_inputs: int, output_width: int) -> None:
        self._by_last_use = [Slot(device, n_inputs, output_width) for _ in range(_SLOTS)]

    def acquire(self) -> Slot:
        """The free slot used last, so a loop that reads each result only ever uses one. Waits if none is."""
        for slot in reversed(self._by_last_use):
            if slot.guard is None or slot.guard.query():
                break
        else:
            slot = self._by_last_use[0]
            assert slot.guard
            slot.guard.synchronize()
        self._by_last_use.remove(slot)
        self._by_last_use.append(slot)
        return slot
