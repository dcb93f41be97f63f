"""A range of layers on one stream: binds the forward pass once per shape, and enqueues it."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import torch

from streamscope.llama.batch import HEADER_SIZE, Inputs, MicroBatch
from streamscope.llama.buffers import Activations, History, Outputs
from streamscope.llama.forward import forward
from streamscope.llama.model import Model
from streamscope.llama.settings import Settings
from streamscope.runtime.interface import HostBuffer, Operation
from streamscope.tracing.records import Pass

_ONE_TOKEN = (1, 1)  # (tokens, outputs): the shape of every step after the prompt
_SHAPES_KEPT = 8


@dataclass(frozen=True)
class _Binding:
    kernels: list[Operation[Any]]
    outputs: Outputs


class Stage:
    def __init__(self, model: Model, layers: range, settings: Settings) -> None:
        device, hidden_size, n_ubatch = model.device, model.config.hidden_size, settings.n_ubatch
        self.stream = device.stream()
        self.activations = Activations.allocate(model, n_ubatch)
        self._model, self._layers, self._settings = model, layers, settings
        self._history = History(model, layers, settings.n_ctx, settings.n_seq)
        self._inputs = device.upload(torch.zeros(HEADER_SIZE + 2 * n_ubatch, dtype=torch.int32))
        self._rows = device.empty(
            (n_ubatch, hidden_size), torch.float32 if settings.embeddings else model.dtype
        )
        self._logits = device.empty((1, model.config.vocab_size), torch.float32)
        self._mean = device.empty((hidden_size,), torch.float32) if settings.pooling == "mean" else None

        # Compile every kernel now, so that no `decode` ever does. Two tokens stand for any prompt.
        self._recent: dict[tuple[int, int], _Binding] = {}
        self._one_token = self._bind_whole(*_ONE_TOKEN)
        device.warm_up(self._one_token.kernels)
        if n_ubatch > 1:
            device.warm_up(self._bind_whole(2, 2).kernels)
        self._graph = device.capture(self._one_token.kernels) if settings.launch == "graph" else None

    def enqueue(self, micro_batch: MicroBatch, staged: HostBuffer) -> Outputs:
        """Queue the upload of a packed micro-batch, then its kernels. They will fill what is returned."""
        self._model.device.tracer.emit(Pass(monotonic_ns(), micro_batch.position, micro_batch.n_tokens))
        self.stream.copy("tokens", self._inputs[: len(micro_batch.packed)], staged)
        shape = (micro_batch.n_tokens, micro_batch.n_outputs)
        if shape == _ONE_TOKEN and self._graph:
            self.stream.replay(self._graph)
            return self._one_token.outputs
        if binding := self._one_token if shape == _ONE_TOKEN else self._recent.get(shape):
            self.stream.enqueue(*binding.kernels)
            return binding.outputs

        # A new shape. Each kernel is enqueued as soon as it is bound, so the device can start at once.
        binding = _Binding([], self._outputs(micro_batch.n_outputs))
        for kernel in self._bind(*shape, binding.outputs):
            self.stream.enqueue(kernel)
            binding.kernels.append(kernel)
        if len(self._recent) == _SHAPES_KEPT:
            del self._recent[next(iter(self._recent))]
        self._recent[shape] = binding
        return binding.outputs

    def _bind(self, n_tokens: int, n_outputs: int, outputs: Outputs) -> Iterator[Operation[Any]]:
        inputs, activations = (
            Inputs.unpack(self._inputs, n_tokens, n_outputs),
            self.activations.first(n_tokens),
        )
        launches = forward(self._model, self._layers, inputs, activations, self._history, outputs)
        return map(self._model.device.bind, launches)

    def _bind_whole(self, n_tokens: int, n_outputs: int) -> _Binding:
        outputs = self._outputs(n_outputs)
        return _Binding(list(self._bind(n_tokens, n_outputs, outputs)), outputs)

    def _outputs(self, n_outputs: int) -> Outputs:
        if n_outputs == 0:
            return Outputs(None, None, self._mean)
        if self._settings.embeddings:
            return Outputs(self._rows[:n_outputs], None, self._mean)
        if n_outputs > len(self._logits):  # a row is large, so there are only as many as were ever needed
            self._logits = self._model.device.empty((n_outputs, self._logits.shape[1]), torch.float32)
            self._recent.clear()
        return Outputs(self._rows[:n_outputs], self._logits[:n_outputs], self._mean)
