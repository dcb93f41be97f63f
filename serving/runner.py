"""Puts a batch on the stream: one upload, the forward pass, the sampler, and the copy of the new tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch

from streamscope.common.switches import EngineSwitches
from streamscope.kernels.decode_attention import Partials
from streamscope.kernels.last_tokens import last_tokens
from streamscope.kernels.tiles import SHORT_BATCH, Tiles, cdiv
from streamscope.llama.batch_sampler import BatchSampler, Methods
from streamscope.llama.buffers import Activations, Outputs
from streamscope.llama.forward import forward, head
from streamscope.llama.kv_cache import KVCache
from streamscope.llama.model import Model
from streamscope.runtime.launch import Label, Launch
from streamscope.runtime.operations import HostBuffer
from streamscope.runtime.replayable import Replayable
from streamscope.runtime.stream import Event
from streamscope.serving.inputs import Inputs
from streamscope.serving.paged_cache import PagedCache
from streamscope.serving.request import Request
from streamscope.serving.scheduler import Batch


def padded(n: int) -> int:
    """Kernels are bound and captured once for each size. So we use few sizes: 1 to 16, 18, 20, ... 32, 36."""
    return n + -n % (1 << max(0, n.bit_length() - 4))


@dataclass
class LaunchedBatch:
    batch: Batch
    tokens: HostBuffer
    arrived: Event

    def wait(self) -> list[int]:
        self.arrived.synchronize()
        return self.tokens.tensor.tolist()


class _Body(NamedTuple):
    """The shape of a step's layers."""

    n_tokens: int
    is_decoding: bool  # each sequence has one token


class _Head(NamedTuple):
    """The shape of what follows them."""

    n_outputs: int
    methods: Methods
    is_decoding: bool


class Runner:
    """At most two steps may be queued: the one that runs, and the next."""

    def __init__(self, model: Model, cache: KVCache, switches: EngineSwitches, n_ctx: int) -> None:
        self._model, self._cache, self._switches = model, cache, switches
        c, device, n_requests = model.config, model.device, padded(switches.max_requests)
        self._n_requests, self.stream = n_requests, device.stream()
        n_bytes = n_requests * (8 * c.vocab_size + n_ctx)  # mostly the logits, and the sampler's weights
        device.require_memory(n_bytes, f"a batch of {switches.max_requests}", "Use a smaller max_requests.")

        # Without chunking, a step can go over its budget by one whole prompt.
        most_tokens = padded(max(2, switches.step_tokens + (0 if switches.chunking else n_ctx)))
        size = sum(Inputs.sizes(n_requests, most_tokens)) + n_requests * cdiv(n_ctx, switches.block_size)
        self._packed = device.upload(torch.zeros(size, dtype=torch.int32))
        # A copy uses its host memory when it runs, not when it is queued. So each queued step has its own.
        self._pinned = cycle(
            [[device.host_buffer((n,), torch.int32).tensor for n in (size, n_requests)] for _ in range(2)]
        )
        self._sampler = BatchSampler(model, max(2, n_requests))
        self._last_rows: dict[Request, int] = {}
        self._logits = device.empty((max(2, n_requests), c.vocab_size), torch.float32)
        self._partials = Partials.allocate(
            device.empty, max(2, n_requests) * c.n_heads, c.head_dim, model.tiles
        )
        self._activations = Activations.allocate(model, max(2, n_requests, padded(switches.step_tokens)))
        self._rows = device.empty((max(2, n_requests), c.hidden_size), self._activations.normed.dtype)
        self._bound: dict[_Body | _Head, Replayable] = {}
        self._warm_up()

    def launch(self, batch: Batch) -> LaunchedBatch:
        """Queue the batch, and return without waiting."""
        n_tokens = sum(chunk.end - chunk.start for chunk in batch.chunks)
        body = _Body(padded(n_tokens), is_decoding=n_tokens == len(batch.chunks))
        sampling = [chunk.request for chunk in batch.chunks if chunk.samples]
        packed, results = next(self._pinned)

        # 1. Upload the tokens and the tables.
        inputs = Inputs.of(packed, self._n_requests, body.n_tokens)
        size = sum(Inputs.sizes(self._n_requests, body.n_tokens))
        size += inputs.fill(batch, self._last_rows, self._switches.block_size)
        self.stream.copy("batch", self._packed[:size], HostBuffer(packed[:size], pinned=True))
        # 2. Run the layers.
        self._kernels(body).launch(self.stream)
        # 3. Sample, and download the tokens. They also stay on the device, for the next step.
        tokens = HostBuffer(results[: len(sampling)], pinned=True)
        if sampling:
            methods = Methods.of([request.sampling for request in sampling])
            self._kernels(_Head(padded(len(sampling)), methods, body.is_decoding)).launch(self.stream)
            self.stream.copy("tokens", tokens, self._sampler.tokens[: len(sampling)])
        self._last_rows = {request: row for row, request in enumerate(sampling)}
        return LaunchedBatch(batch, tokens, self.stream.record())

    def bind_every_shape(self) -> None:
        """A server does this at its start, as vLLM captures its graphs. Else each waits until it is used."""
        for is_decoding, most in [(True, self._n_requests), (False, min(512, self._switches.step_tokens))]:
            for n_tokens in range(1 if is_decoding else 2, most + 1):
                self._kernels(_Body(padded(n_tokens), is_decoding))

    def _kernels(self, shape: _Body | _Head) -> Replayable:
        device = self._model.device
        if isinstance(shape, _Body) and shape.n_tokens > len(self._activations.x):
            self._activations = Activations.allocate(self._model, shape.n_tokens)
            self._bound.clear()  # what is queued keeps the old memory alive
        if shape not in self._bound:
            kernels = [device.bind(each) for each in self._launches(shape, self._model.tiles)]
            as_graph = shape.is_decoding and self._switches.launch == "graph"
            self._bound[shape] = Replayable(device, kernels, as_graph=as_graph)
        return self._bound[shape]

    def _launches(self, shape: _Body | _Head, tiles: Tiles) -> Iterator[Launch]:
        launches = self._body(shape, tiles) if isinstance(shape, _Body) else self._head(shape, tiles)
        return map(self._model.substitute, launches)

    def _body(self, shape: _Body, tiles: Tiles) -> Iterator[Launch]:
        model, n_tokens = self._model, shape.n_tokens
        inputs, a = Inputs.of(self._packed, self._n_requests, n_tokens), self._activations.first(n_tokens)
        is_split = shape.is_decoding and model.splits_attention
        partials = self._partials.first(n_tokens * model.config.n_heads) if is_split else None
        n_sequences = n_tokens if shape.is_decoding else min(n_tokens - 1, self._n_requests)
        cache = PagedCache(self._cache, self._switches.block_size, inputs.paging, n_sequences, partials)
        yield last_tokens(Label("last tokens"), inputs.tokens, self._sampler.tokens)
        layers, outputs = range(model.config.n_layers), Outputs(inputs.output_rows)
        yield from forward(model, layers, inputs.tokens, a, cache, outputs, tiles, fuse=self._switches.fuse)

    def _head(self, shape: _Head, tiles: Tiles) -> Iterator[Launch]:
        n, inputs = shape.n_outputs, Inputs.of(self._packed, self._n_requests, 1)
        outputs = Outputs(inputs.output_rows[:n], self._rows[:n], self._logits[:n])
        yield from head(self._model, self._activations, outputs, tiles)
        yield from self._sampler.launches(self._logits[:n], inputs.settings, shape.methods)

    def _warm_up(self) -> None:
        """Compile every kernel now, so that no request waits for that. The inputs are zeros."""
        device, tiles, launches = self._model.device, self._model.tiles, list[Launch]()
        shapes: list[_Body | _Head] = [_Body(1, is_decoding=True), _Body(2, is_decoding=False)]
        shapes += [_Head(n, Methods(True, True, True), is_decoding=True) for n in (1, 2)]
        for each in tiles.for_warming_up(SHORT_BATCH + 1):
            for shape in shapes:
                launches += self._launches(shape, each)
        # Every layer launches the same kernels.
        device.warm_up(device.bind_all([each for each in launches if not each.label.layer]))
