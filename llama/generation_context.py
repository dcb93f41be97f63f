"""What generation needs of a context beyond the public API: sampling on the device, rewinding, switching."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from streamscope.common.switches import Switches
from streamscope.kernels.argmax import NO_TOKEN
from streamscope.llama.batch import Batch, MicroBatch
from streamscope.llama.buffers import Outputs
from streamscope.llama.context import Context
from streamscope.llama.device_sampling import DeviceSampler
from streamscope.llama.errors import NonFiniteLogitsError
from streamscope.llama.model import Model
from streamscope.llama.results import ResultBuffer
from streamscope.llama.sampling import Sampler
from streamscope.llama.settings import Settings
from streamscope.runtime.device import Device
from streamscope.runtime.stream import Event


@dataclass(frozen=True)
class SampledToken:
    """A token that the device will choose, and a copy will bring."""

    device: Device[Any]
    buffer: ResultBuffer
    has_arrived: Event

    def wait(self) -> int:
        """Waits for this token alone, and not for what was queued behind it."""
        with self.device.span("token.wait"):
            self.has_arrived.synchronize()
            token = int(self.buffer.read(0))
        if token == NO_TOKEN.value:
            raise NonFiniteLogitsError
        return token


class GenerationContext(Context):
    def __init__(self, model: Model, n_ctx: int, switches: Switches, sampler: Sampler) -> None:
        self.sampler = sampler
        self._device_sampler = DeviceSampler(model, sampler)
        self._allocate(model, Settings(n_ctx))
        self._use(switches)

    @property
    def device(self) -> Device[Any]:
        return self._device

    @property
    def switches(self) -> Switches:
        return self._switches

    @property
    def n_ctx(self) -> int:
        return self._settings.n_ctx

    @property
    def length(self) -> int:
        """The tokens in the cache, once all that is queued has run."""
        return self._lengths[0]

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._all_done.query()

    def sampled_token(self) -> SampledToken:
        """The token that follows the last batch."""
        return SampledToken(self._device, self._token_buffers[0], self._all_done)

    def decode_sampled_token(self) -> None:
        """`decode` of a token that the host has not seen: the device copies it from its own sampler."""
        with self._device.span("decode"):
            placeholder = self._check([0], outputs=None, seq_id=0)
            self._enqueue(replace(placeholder, is_on_device=True), seq_id=0)

    def rewind(self, length: int) -> None:
        """Forget the later tokens. Attention never looks past its position, so nothing needs erasing."""
        self._lengths[0] = min(self.length, length)

    def switch(self, switches: Switches) -> None:
        """Go on with other switches and the same KV cache. If they are refused, nothing changes."""
        old = self._pipeline
        if self.is_busy:
            self.synchronize()
        self._use(switches)
        old.close()

    def _use(self, switches: Switches) -> None:
        self._connect(switches, None if switches.sample == "host" else self._device_sampler)
        # Two, since a host that runs ahead reads one token while the next may be arriving.
        self._token_buffers = [
            ResultBuffer(self._device, "token", 1, switches.copy, torch.int32) for _ in range(2)
        ]

    def _enqueue(self, batch: Batch, seq_id: int) -> None:
        super()._enqueue(batch, seq_id)
        self._all_done = self._pipeline.record()

    def _enqueue_copies(self, micro_batch: MicroBatch, outputs: Outputs, seq_id: int) -> None:
        if self._switches.sample == "host":
            super()._enqueue_copies(micro_batch, outputs, seq_id)
        elif micro_batch.n_outputs:
            self._token_buffers.reverse()
            with self._pipeline.downloading() as stream:
                token = self._device_sampler.token.view(1, 1)
                self._token_buffers[0].enqueue_copy(stream, 0, token, micro_batch.end)
