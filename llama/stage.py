"""A range of layers on one stream: binds the forward pass once per shape, and enqueues it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from streamscope.common.switches import Switches
from streamscope.llama.batch import HEADER_SIZE, Inputs
from streamscope.llama.buffers import WARM_UP_TOKENS, Activations, History, Outputs
from streamscope.llama.device_sampling import DeviceSampler
from streamscope.llama.forward import forward
from streamscope.llama.model import Model
from streamscope.llama.settings import Settings
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import Operation
from streamscope.runtime.stream import Event, Stream

_ONE_TOKEN = (1, 1)  # (tokens, outputs): the shape of every step after the prompt
_SHAPES_KEPT = 8


class Job(NamedTuple):
    """What all the stages of a context have in common."""

    model: Model
    history: History
    settings: Settings
    switches: Switches
    sampler: DeviceSampler | None


@dataclass(frozen=True)
class _Binding:
    kernels: list[Operation[Any]]
    outputs: Outputs


class Stage:
    def __init__(self, job: Job, layers: range, stream: Stream[Any]) -> None:
        model, settings = job.model, job.settings
        device, config = model.device, model.config
        n_ubatch = min(job.switches.ubatch, settings.n_ctx)
        self._job, self._layers = job, layers
        self._is_last = layers.stop == config.n_layers
        self.stream = stream
        self.taken: Event | None = None  # when another stream will have copied this stage's last results

        self.activations = Activations.allocate(model, n_ubatch)
        warm_up_inputs = torch.zeros(HEADER_SIZE + 2 * n_ubatch, dtype=torch.int32)
        Inputs.unpack(warm_up_inputs, 1, 1).first_cell.fill_(job.history.spare_cell)
        self.inputs = device.upload(warm_up_inputs)
        row_dtype = torch.float32 if settings.embeddings else model.dtype
        self._rows = device.empty((n_ubatch, config.hidden_size), row_dtype)
        self._logits = device.empty((1, config.vocab_size), torch.float32)
        has_mean = settings.pooling == "mean"
        self._mean = device.empty((config.hidden_size,), torch.float32) if has_mean else None

        self._recent: dict[tuple[int, int], _Binding] = {}  # by shape, oldest first
        self._one_token = self._warm_up(n_ubatch)
        self._graph = device.capture(self._one_token.kernels) if job.switches.launch == "graph" else None

    def run(self, n_tokens: int, n_outputs: int) -> Outputs:
        """Queue the kernels for the micro-batch in `inputs`. They will fill what is returned."""
        shape = (n_tokens, n_outputs if self._is_last else 1)
        if shape == _ONE_TOKEN and self._graph:
            self.stream.replay(self._graph)
            return self._one_token.outputs
        binding = self._one_token if shape == _ONE_TOKEN else self._recent.get(shape)
        if binding:
            self.stream.enqueue(*binding.kernels)
            return binding.outputs

        # A new shape. Each kernel is enqueued as soon as it is bound, so the device can start at once.
        binding = _Binding([], self._outputs(n_outputs))
        for kernel in map(self.stream.device.bind, self._launches(*shape, binding.outputs)):
            self.stream.enqueue(kernel)
            binding.kernels.append(kernel)
        if len(self._recent) == _SHAPES_KEPT:
            del self._recent[next(iter(self._recent))]
        self._recent[shape] = binding
        return binding.outputs

    def _warm_up(self, n_ubatch: int) -> _Binding:
        """Compile every kernel now, so that no `decode` ever does. Gives the binding for one token."""
        device, outputs = self.stream.device, self._outputs(1)
        launches = list(self._launches(*_ONE_TOKEN, outputs))
        n_for_one_token = len(launches)
        if n_ubatch >= WARM_UP_TOKENS:
            launches += self._launches(WARM_UP_TOKENS, WARM_UP_TOKENS, self._outputs(WARM_UP_TOKENS))
        kernels = device.bind_all(launches)
        device.warm_up(kernels)
        return _Binding(kernels[:n_for_one_token], outputs)

    def _launches(self, n_tokens: int, n_outputs: int, outputs: Outputs) -> Iterator[Launch]:
        model, history, _, switches, sampler = self._job
        inputs = Inputs.unpack(self.inputs, n_tokens, n_outputs)
        activations = self.activations.first(n_tokens)
        launches = forward(model, self._layers, inputs, activations, history, outputs, fuse=switches.fuse)
        yield from map(model.rewrite, launches)
        if sampler and outputs.logits is not None:
            yield from sampler.launches(outputs.logits[0], inputs)

    def _outputs(self, n_outputs: int) -> Outputs:
        if n_outputs == 0 or not self._is_last:
            return Outputs(None, None, self._mean)
        if self._job.settings.embeddings:
            return Outputs(self._rows[:n_outputs], None, self._mean)
        if n_outputs > len(self._logits):  # a row is large, so there are only as many as were ever needed
            self._logits = self._job.model.device.empty((n_outputs, self._logits.shape[1]), torch.float32)
            self._recent.clear()
        return Outputs(self._rows[:n_outputs], self._logits[:n_outputs], self._mean)
