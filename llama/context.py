"""`Context`: `decode` queues the work, and the getters wait for it. The names and rules are llama.cpp's."""

import atexit
import operator
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

import torch

from streamscope.common.defaults import DEFAULT_CONTEXT
from streamscope.common.switches import Switches
from streamscope.llama.batch import HEADER_SIZE, Batch, MicroBatch, TokenOnDevice, check_batch
from streamscope.llama.buffers import Outputs
from streamscope.llama.kv_cache import KVCache
from streamscope.llama.loop_trace import LoopTrace
from streamscope.llama.model import Model
from streamscope.llama.params import ContextParams
from streamscope.llama.pipeline import Pipeline
from streamscope.llama.sampling import DeviceSampler, SampledToken, Sampler
from streamscope.llama.stage import Stage
from streamscope.llama.transfers import ResultBuffer, Slots
from streamscope.tracing.records import Switched


class Context:
    """A KV cache and a stream, for running a model. Use it from one thread at a time.

    docs/api.md explains each keyword. With a `sampler` the device chooses the tokens, and with a `trace`
    the caller's loop is recorded into that file.
    """

    def __init__(
        self,
        model: Model,
        *,
        n_ctx: int = DEFAULT_CONTEXT,
        n_ubatch: int = Switches.ubatch,
        n_seq: int = 1,
        embeddings: bool = False,
        pooling: str | None = None,
        sync: str = Switches.sync,
        copy: str = Switches.copy,
        launch: str = Switches.launch,
        fuse: bool = False,
        copy_stream: bool = False,
        stages: int = 1,
        sampler: Sampler | None = None,
        trace: str | os.PathLike[str] | None = None,
        _switches: Switches | None = None,  # in place of the keywords, for the commands, which have more
    ) -> None:
        if not isinstance(sampler, Sampler | None):
            raise ValueError(f"sampler must be a Sampler, which can run on the device, not {sampler!r}")
        if sampler and sync == "never":
            raise ValueError('a sampler cannot go with sync="never": reading its token always waits')
        sample = "device" if sampler else "host"
        switches = _switches or Switches(
            sync, copy, launch, sample, fuse, copy_stream, stages, n_ubatch, weights=model.quantization
        )
        params = ContextParams(n_ctx, n_seq, embeddings, pooling, switches)
        self.params = params = replace(params, n_ctx=model.config.usable_context(params.n_ctx))
        self._trace = None if trace is None else LoopTrace(model, trace, has_logits=not embeddings)
        self.model = self._trace.model if self._trace else model
        self.device, self.sampler, self._is_closed = self.model.device, sampler or Sampler(), False
        self._kv_cache = KVCache(self.model, params.n_ctx, params.n_seq)
        # At worst each token is a micro-batch of its own: a header, its id and its output row.
        self.slots = Slots(self.device, (HEADER_SIZE + 2) * params.n_ctx)
        self._open_streams(switches)
        self.lengths = [0] * params.n_seq  # the tokens in each sequence, once all that is queued has run
        self._last: Batch | None = None
        self._n_rewinds = 0
        if self._trace:
            self._trace.file.start()
            atexit.register(self._close_at_exit)

    # Queueing

    def decode(self, tokens: Sequence[int], outputs: Sequence[bool] | None = None, seq_id: int = 0) -> None:
        """Queue these tokens' forward pass and the copy of its results, and return without waiting.

        `outputs` has one bool per token. By default only the last is an output, or all with `embeddings`.
        A bad batch raises ValueError and changes nothing.
        """
        batch = self._check(tokens, outputs, seq_id)
        if self._trace:
            self._trace.decode(batch)
        with self.device.span("decode", "enqueue"), self.slots.borrow(self._stream, self.synchronize) as slot:
            self._last = None  # its results are about to be overwritten
            self._results.reserve(len(batch.output_indices))
            for micro_batch in batch.split(self.params.switches.ubatch, self.params.n_ctx):
                self._begin_pass(micro_batch.position, micro_batch.n_tokens)
                # 1. Upload the tokens.
                self._stage.upload(micro_batch, slot.write(micro_batch.packed))
                # 2. Run the kernels of every layer.
                results = self._stage.run(micro_batch)
                # 3. Download the results.
                self._download(micro_batch, results, seq_id)
        self.lengths[seq_id] += len(batch.tokens)
        self._last = batch

    def _download(self, micro_batch: MicroBatch, results: Outputs, seq_id: int) -> None:
        rows = results.rows if self.params.embeddings else results.logits
        next_position = micro_batch.position + micro_batch.n_tokens
        if rows is not None and self._device_sampler:
            self._sampled = self._device_sampler.download(self._stream, next_position)
            if self._trace:
                self._trace.queued(self._sampled, next_position)
        elif rows is not None:
            self._results.download(self._stream, rows, micro_batch.outputs_before, next_position)
        if self.params.pooling and micro_batch.is_last:
            last_row = self._stage.activations.final[micro_batch.n_tokens - 1]
            pooled = last_row if results.mean is None else results.mean.result
            self._pooled.download(self._stream, pooled.view(1, -1), seq_id, next_position)

    # Waiting

    def synchronize(self) -> None:
        """Wait until everything queued has run. The getters call this, so you need not."""
        self._stream.synchronize(*self.streams[:-1])

    def get_logits_ith(self, i: int) -> torch.Tensor:
        """The logits after the last batch's token i. A negative i counts back through its outputs."""
        with self.device.span("get_logits_ith"):
            if self._waits_on_read:
                self.synchronize()  # a profiler attributes the whole forward pass to this line
            return self._results.read(self._last_batch("logits").output_row(operator.index(i)))

    def get_logits(self) -> torch.Tensor:
        """The last batch's logits, as [outputs, vocabulary]."""
        with self.device.span("get_logits"):
            if self._waits_on_read:
                self.synchronize()
            return self._results.read(slice(len(self._last_batch("logits").output_indices)))

    def get_embeddings_ith(self, i: int) -> torch.Tensor:
        """One row of `get_embeddings`, with i as in `get_logits_ith`."""
        with self.device.span("get_embeddings_ith"):
            if self._waits_on_read:
                self.synchronize()
            return self._results.read(self._last_batch("embeddings").output_row(operator.index(i)))

    def get_embeddings(self) -> torch.Tensor:
        """The last batch's hidden states after the final norm, as [outputs, hidden]."""
        with self.device.span("get_embeddings"):
            if self._waits_on_read:
                self.synchronize()
            return self._results.read(slice(len(self._last_batch("embeddings").output_indices)))

    def get_embeddings_seq(self, seq_id: int) -> torch.Tensor:
        """The pooled embedding of a sequence's last batch."""
        with self.device.span("get_embeddings_seq"):
            if self._waits_on_read:
                self.synchronize()
            if not self.params.pooling:
                raise RuntimeError('nothing is pooled: make the Context with embeddings=True, pooling="mean"')
            if not self._length_of(seq_id):
                raise RuntimeError(f"sequence {seq_id} has no embedding: nothing has been decoded for it")
            return self._pooled.read(seq_id)

    # Sampling on the device

    def sampled_token(self) -> SampledToken:
        """The token that will follow the last batch. Only its `wait` waits."""
        self._last_batch("sampled tokens")
        return self._sampled

    def decode_sampled_token(self) -> None:
        """`decode` of that token, which the host need not have seen: it is copied within the device."""
        last = self._last_batch("sampled tokens")
        if self.lengths[last.seq_id] != last.position + len(last.tokens):
            raise RuntimeError("the sampled token follows tokens that rewind has removed: call decode first")
        self.decode(TokenOnDevice([0]), seq_id=last.seq_id)

    # Forgetting, and ending

    def rewind(self, length: int, seq_id: int = 0) -> None:
        """Keep a sequence's first tokens. Attention never looks past its position, so nothing is erased."""
        held = self._length_of(seq_id)
        if not hasattr(length, "__index__") or not 0 <= length <= held:
            raise ValueError(f"cannot rewind to {length!r} tokens: sequence {seq_id} holds {held}")
        self.lengths[seq_id] = operator.index(length)
        self._n_rewinds += 1

    def reset(self) -> None:
        """Forget every sequence, and the last batch's results."""
        self.lengths = [0] * self.params.n_seq
        self._last = None
        self._n_rewinds += 1

    def close(self) -> None:
        """Wait for what is queued, finish the recording, and free the KV cache. It may be called twice."""
        self._close(after=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close(after=error_type)

    def _close_at_exit(self) -> None:
        with suppress(RuntimeError):  # a fault, or a fork. There is nobody left to tell
            self._close(after=getattr(sys, "last_type", None))

    def _close(self, after: type[BaseException] | None) -> None:
        """`after` is the error that ended the caller's loop."""
        if self._is_closed:
            return
        self._is_closed, self._last = True, None
        try:
            if after is not KeyboardInterrupt:
                self.drain()
                for stream in self.streams:
                    stream.close()
        except RuntimeError:
            if after is None:  # else the caller has an error already, and a fault would only repeat it
                raise
        finally:
            del self._stage, self._kv_cache
            if self._trace:
                atexit.unregister(self._close_at_exit)
                self._trace.finish(self.lengths)

    # For the commands and the live view. These two are not part of the public API.

    def drain(self) -> None:
        """A wait that a recording does not count as the loop's own."""
        if self.slots.is_busy:
            with self.device.span("drain", "drain"):
                self.synchronize()

    def switch(self, switches: Switches) -> None:
        """Go on with other switches and the same KV cache. If they are refused, nothing changes."""
        self.drain()
        old = self.streams
        self._open_streams(switches)
        for stream in old:
            stream.close()

    # Setting up, and checking

    def _open_streams(self, switches: Switches) -> None:
        """All that the switches decide: the weights, the streams, the bound kernels, and where results go."""
        model, device, config = self.model.quantized_as(switches.weights), self.device, self.model.config
        switches = switches.resolved(prefers_graphs=device.prefers_graphs, n_gpus=len(device.members))
        params = replace(self.params, switches=switches)
        sampler = None if switches.sample == "host" else DeviceSampler(model, self.sampler, switches.copy)
        new_stage = partial(Stage, model, self._kv_cache, params, sampler)
        if switches.stages == 1 and not switches.copy_stream:
            streams = [device.stream()]
            self._stage: Stage | Pipeline = new_stage(streams[0], range(config.n_layers))
        else:
            self._stage = Pipeline(model, switches, new_stage)
            streams = self._stage.streams
        for stream in streams:
            stream.is_blocking = switches.sync == "every-op"
            stream.launch_cost_ns = round(switches.launch_cost * 1000)
        self.model, self.streams = model, streams
        self._begin_pass = partial(device.tracer.begin_pass, needs_each_kernel=switches.concern_each_launch)
        self._stream = streams[-1]  # where a batch ends. By default it is the only one
        self.params, self._device_sampler, self._waits_on_read = params, sampler, switches.sync != "never"

        hidden = config.hidden_size
        name, width = ("embeddings", hidden) if params.embeddings else ("logits", config.vocab_size)
        self._gives = "sampled tokens" if sampler else name
        self._results = ResultBuffer(device, name, (1, width), switches.copy, self._trace)
        self._pooled = ResultBuffer(device, "pooled embedding", (params.n_seq, hidden), switches.copy)
        device.tracer.emit(Switched(device.tracer.now(), vars(switches), device.describe(switches.stages)))

    def _check(self, tokens: object, outputs: object, seq_id: int) -> Batch:
        config, n_ctx, length = self.model.config, self.params.n_ctx, self._length_of(seq_id)
        ids, rows = check_batch(tokens, outputs, config.vocab_size, all_by_default=self.params.embeddings)
        if length + len(ids) > n_ctx:
            limit = "the model's sliding window" if n_ctx == config.window else "n_ctx"
            raise ValueError(
                f"no room in the context for {len(ids)} more token(s): sequence {seq_id} holds {length}, "
                f"and {limit} is {n_ctx}"
            )
        if self._device_sampler and rows not in ([], [len(ids) - 1]):
            raise ValueError("with a sampler on the device, only a batch's last token can be an output")
        # Each sequence draws its own random numbers, and new ones after a rewind or a reset.
        first_draw = (self._n_rewinds * self.params.n_seq + seq_id) * n_ctx % 2**30
        is_on_device = isinstance(tokens, TokenOnDevice)
        return Batch(ids, rows, operator.index(seq_id), length, int(first_draw), is_on_device)

    def _length_of(self, seq_id: int) -> int:
        if self._is_closed:
            raise RuntimeError("this Context is closed: make a new one")
        if not hasattr(seq_id, "__index__") or not 0 <= seq_id < self.params.n_seq:
            raise ValueError(f"seq_id {seq_id!r} is out of range: n_seq is {self.params.n_seq}")
        return self.lengths[seq_id]

    def _last_batch(self, wanted: str) -> Batch:
        if wanted != self._gives:
            sampler = "a sampler" if self._device_sampler else "no sampler"
            made = f"embeddings={self.params.embeddings} and {sampler}"
            raise RuntimeError(f"there are no {wanted}: this Context was made with {made}")
        if self._last is None:
            remedy = "this Context is closed" if self._is_closed else "call decode first"
            raise RuntimeError(f"there are no {wanted}: {remedy}")
        if not self._last.output_indices:
            raise RuntimeError(f"there are no {wanted}: no token of the last batch was an output")
        return self._last
