"""Puts the forward pass on a stream. Its launches are bound once for each shape of batch, and then reused."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

import torch

from streamscope.kernels.tiles import Tiles
from streamscope.llama.batch import HEADER_SIZE, Inputs, MicroBatch
from streamscope.llama.buffers import Activations, Mean, Outputs
from streamscope.llama.forward import forward
from streamscope.llama.kv_cache import WARM_UP_TOKENS, ContiguousCache, KVCache
from streamscope.llama.model import Model
from streamscope.llama.params import ContextParams
from streamscope.llama.sampling import DeviceSampler
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import HostBuffer, Operation
from streamscope.runtime.replayable import Replayable
from streamscope.runtime.stream import Stream

_ONE_TOKEN = (1, 1)  # (tokens, outputs): the shape of every step after the prompt
_SHAPES_KEPT, _LONGEST_GRAPH = 12, 33


class _Binding(NamedTuple):
    """The kernels for one shape, with their arguments, and the memory that they fill."""

    kernels: list[Operation]
    outputs: Outputs


class Stage:
    """Some layers, their buffers, and the stream that runs them. By default one stage has all the layers."""

    def __init__(
        self,
        model: Model,
        kv_cache: KVCache,
        params: ContextParams,
        sampler: DeviceSampler | None,
        stream: Stream,
        layers: range,
    ) -> None:
        model = replace(model, device=model.device.of_layer(layers.start, model.config.n_layers))  # its GPU
        device, config = model.device, model.config
        n_ubatch = min(params.switches.ubatch, params.n_ctx)
        self._model, self._kv_cache, self._params, self._sampler = model, kv_cache, params, sampler
        self._layers, self._has_head = layers, layers.stop == config.n_layers
        self.stream = stream

        self.activations = Activations.allocate(model, n_ubatch)
        warm_up_inputs = torch.zeros(HEADER_SIZE + 2 * n_ubatch, dtype=torch.int32)
        Inputs.unpack(warm_up_inputs, 1, 1).first_cell.fill_(kv_cache.spare_cell)
        self._inputs = device.upload(warm_up_inputs)
        row_dtype = torch.float32 if params.embeddings else self.activations.normed.dtype
        self._rows = device.empty((n_ubatch, config.hidden_size), row_dtype)
        self._logits = device.empty((1, config.vocab_size), torch.float32)
        self._mean = device.empty((config.hidden_size,), torch.float32) if params.pooling == "mean" else None

        self._recent: dict[tuple[int, int], tuple[Replayable, Outputs]] = {}  # by shape, oldest first
        kernels, self._one_tokens_outputs = self._warm_up(n_ubatch)
        self._one_token = Replayable(device, kernels, as_graph=params.switches.launch == "graph")

    def upload(self, micro_batch: MicroBatch, pinned: HostBuffer) -> None:
        """Queue the copy of the tokens and their position. The kernels always read them from `_inputs`."""
        self.stream.copy("tokens", self._inputs[: len(micro_batch.packed)], pinned)
        if micro_batch.is_on_device and self._sampler and self._layers.start == 0:
            self.stream.copy("sampled token", Inputs.unpack(self._inputs, 1, 1).tokens, self._sampler.token)

    def run(self, micro_batch: MicroBatch) -> Outputs:
        """Queue the kernels. They will fill the memory that is returned."""
        shape = (micro_batch.n_tokens, micro_batch.n_outputs if self._has_head else 1)
        if shape == _ONE_TOKEN:
            self._one_token.launch(self.stream)
            return self._one_tokens_outputs
        if recent := self._recent.get(shape):
            kernels_again, outputs = recent
            kernels_again.launch(self.stream)
            return outputs

        # A new shape. Each layer is enqueued as soon as it is bound, so the device can start at once.
        launches, outputs = self._pass(*shape, self._model.tiles)
        binding = _Binding([], outputs)
        for _, layer in groupby(launches, lambda each: each.label.layer):
            kernels = [self._model.device.bind(launch) for launch in layer]
            self.stream.enqueue(*kernels)
            binding.kernels.extend(kernels)
        if len(self._recent) == _SHAPES_KEPT:
            del self._recent[next(iter(self._recent))]
        # A pass that checks guesses comes again and again, as one token's does. A prompt's does not.
        as_graph = (
            self._params.switches.launch == "graph" and _LONGEST_GRAPH >= shape[0] == micro_batch.n_outputs
        )
        self._recent[shape] = Replayable(self._model.device, binding.kernels, as_graph=as_graph), outputs
        return binding.outputs

    def _warm_up(self, n_ubatch: int) -> _Binding:
        """Compile every kernel now, so that no `decode` ever does. Gives the binding for one token."""
        device, tiles = self._model.device, self._model.tiles
        one_token, outputs = self._pass(*_ONE_TOKEN, tiles)
        launches = list(one_token)
        n_for_one_token = len(launches)
        if n_ubatch >= WARM_UP_TOKENS:
            for each in tiles.for_warming_up(n_ubatch):
                launches += self._pass(WARM_UP_TOKENS, WARM_UP_TOKENS, each)[0]
        kernels = device.bind_all(launches)
        device.warm_up(kernels)
        return _Binding(kernels[:n_for_one_token], outputs)

    def _pass(self, n_tokens: int, n_outputs: int, tiles: Tiles) -> tuple[Iterator[Launch], Outputs]:
        """The launches for one shape of batch, and the memory that they fill."""
        inputs, a = Inputs.unpack(self._inputs, n_tokens, n_outputs), self.activations.first(n_tokens)
        cache, outputs = ContiguousCache(self._kv_cache, inputs, a.partials), self._outputs(inputs)
        model, fuse = self._model, self._params.switches.fuse
        launches = forward(model, self._layers, inputs.tokens, a, cache, outputs, tiles, fuse=fuse)
        launches = map(model.substitute, launches)
        if self._sampler and outputs.logits is not None:
            launches = chain(launches, self._sampler.launches(outputs.logits[:1], inputs))
        return launches, outputs

    def _outputs(self, inputs: Inputs) -> Outputs:
        indices, n_outputs = inputs.output_rows, len(inputs.output_rows)
        mean = None if self._mean is None else Mean(self._mean, inputs.rows_before, inputs.batch_size)
        if n_outputs == 0 or not self._has_head:
            return Outputs(indices, mean=mean)
        if self._params.embeddings:
            return Outputs(indices, self._rows[:n_outputs], mean=mean)
        if n_outputs > len(self._logits):  # a row is large, so there are only as many as were ever needed
            n_rows = max(n_outputs, 8)  # or each further guess would make us bind every shape again
            self._logits = self._model.device.empty((n_rows, self._logits.shape[1]), torch.float32)
            self._recent.clear()
        return Outputs(indices, self._rows[:n_outputs], self._logits[:n_outputs])
