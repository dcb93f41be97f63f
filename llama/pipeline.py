"""Several streams, and the events that order them. Only `stages`, `copy_stream` and several GPUs come here.

Each stage has some of the layers, and can take the next micro-batch while the stage after it works on this
one. Where one stream reads what another wrote, two events are needed. At the hand-off, the reader waits
until the data is there. Later, the writer waits until the data has been consumed, before it writes again.
"""

from collections.abc import Callable
from itertools import pairwise

from streamscope.common.switches import Switches
from streamscope.llama.batch import MicroBatch
from streamscope.llama.buffers import Outputs
from streamscope.llama.model import Model
from streamscope.llama.stage import Stage
from streamscope.runtime.operations import HostBuffer
from streamscope.runtime.stream import Event, Stream


class Pipeline:
    """Takes the place of a single `Stage`. A batch ends on the last of its `streams`."""

    def __init__(self, model: Model, switches: Switches, new_stage: Callable[[Stream, range], Stage]) -> None:
        device, n, n_layers = model.device, switches.stages, model.config.n_layers
        if n > n_layers:
            raise ValueError(f"{n} stages are too many: the model has only {n_layers} layers to share out")
        parts = [range(i * n_layers // n, (i + 1) * n_layers // n) for i in range(n)]
        self.streams = [
            device.of_layer(layers.start, n_layers).stream(f"stage {i + 1}", "stage", one_of=n)
            if n > 1
            else device.stream()
            for i, layers in enumerate(parts)
        ]
        self._stages = list(map(new_stage, self.streams, parts))
        self.activations = self._stages[-1].activations
        self._has_copy_stream, self._is_downloading = switches.copy_stream, False
        if switches.copy_stream:
            self.streams.append(device.stream("copy", "copy"))
        # When the next stream will have copied a stage's last results.
        self._consumed: dict[Stage, Event] = {}

    def upload(self, micro_batch: MicroBatch, pinned: HostBuffer) -> None:
        """Every stage needs the position, so each gets a copy."""
        first, last = self._stages[0], self._stages[-1]
        if self._is_downloading:
            self._consumed[last] = self.streams[-1].record()
        # The first stage needs the token that the last chose.
        if micro_batch.is_on_device and first is not last:
            first.stream.wait_event(last.stream.record())
        for stage in self._stages:
            if consumed := self._consumed.pop(stage, None):
                stage.stream.wait_event(consumed)
            stage.upload(micro_batch, pinned)

    def run(self, micro_batch: MicroBatch) -> Outputs:
        outputs, rows = self._stages[0].run(micro_batch), slice(micro_batch.n_tokens)
        for writer, reader in pairwise(self._stages):
            reader.stream.wait_event(writer.stream.record())
            reader.stream.copy("activations", reader.activations.x[rows], writer.activations.x[rows])
            self._consumed[writer] = reader.stream.record()
            outputs = reader.run(micro_batch)
        self._is_downloading = self._has_copy_stream and (micro_batch.n_outputs > 0 or micro_batch.is_last)
        if self._is_downloading:
            self.streams[-1].wait_event(self._stages[-1].stream.record())
        return outputs
