"""`Context`: `decode` enqueues, and the getters wait. The names and the rules are llama.cpp's."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import torch

from streamscope.common.switches import Switches
from streamscope.llama.batch import HEADER_SIZE, Batch, MicroBatch
from streamscope.llama.buffers import History, Outputs
from streamscope.llama.device_sampling import DeviceSampler
from streamscope.llama.model import Model
from streamscope.llama.pipeline import Pipeline
from streamscope.llama.results import ResultBuffer
from streamscope.llama.settings import Settings
from streamscope.llama.stage import Job
from streamscope.llama.staging import Slots
from streamscope.runtime.errors import OutOfDeviceMemoryError
from streamscope.tracing.records import Switched


class Context:
    """A KV cache and a stream, for running a model. Use it from one thread at a time.

    n_ctx        tokens that each sequence can hold
    n_ubatch     a longer batch is cut into micro-batches of this many tokens
    n_seq        independent sequences, chosen by `seq_id`
    embeddings   give the final hidden states in place of logits
    pooling      "mean" or "last": also give one embedding for each sequence
    sync         wait "on-read", after "every-op", or "never", which makes the getters give stale results
    copy         "async", or one that makes `decode` wait: "pageable" or "blocking"
    launch       "eager" or "graph": a token's kernels one by one, or in one call; "auto" suits the device
    fuse         fold the small kernels into the matrix products
    copy_stream  copy the results on a second stream
    stages       split the layers over this many streams
    """

    def __init__(
        self,
        model: Model,
        *,
        n_ctx: int = 2048,
        n_ubatch: int = 512,
        n_seq: int = 1,
        embeddings: bool = False,
        pooling: str | None = None,
        sync: str = "on-read",
        copy: str = "async",
        launch: str = "auto",
        fuse: bool = False,
        copy_stream: bool = False,
        stages: int = 1,
    ) -> None:
        switches = Switches(
            sync=sync,
            copy=copy,
            launch=launch,
            fuse=fuse,
            copy_stream=copy_stream,
            stages=stages,
            ubatch=n_ubatch,
        )
        self._allocate(model, Settings(n_ctx, n_seq, embeddings, pooling))
        self._connect(switches)

    def _allocate(self, model: Model, settings: Settings) -> None:
        """What stays the same whatever the switches."""
        self._model, self._device = model, model.device
        n_ctx = model.config.usable_context(settings.n_ctx)
        self._settings = replace(settings, n_ctx=n_ctx)
        self._history = History(model, n_ctx, settings.n_seq)
        # At worst each token is a micro-batch: a header, its id and its output row.
        self._slots = Slots(model.device, (HEADER_SIZE + 2) * n_ctx)
        self._output_name = "embeddings" if settings.embeddings else "logits"
        self.reset()

    def _connect(self, switches: Switches, sampler: DeviceSampler | None = None) -> None:
        """What the switches decide: the streams, the bound kernels, and the memory that results go to."""
        device, config, settings = self._device, self._model.config, self._settings
        switches = switches.resolved(prefers_graphs=device.prefers_graphs)
        self._pipeline = Pipeline(Job(self._model, self._history, settings, switches, sampler))
        self._switches = switches
        width = config.hidden_size if settings.embeddings else config.vocab_size
        self._results = ResultBuffer(device, self._output_name, width, switches.copy)
        self._pooled = ResultBuffer(device, "pooled embedding", config.hidden_size, switches.copy)
        self._pooled.reserve(settings.n_seq)
        device.tracer.emit(Switched(device.tracer.now(), vars(switches), device.describe(switches.stages)))

    def reset(self) -> None:
        """Forget every sequence, and the last batch's results."""
        self._lengths = [0] * self._settings.n_seq
        self._last: Batch | None = None

    def decode(self, tokens: Sequence[int], outputs: Sequence[bool] | None = None, seq_id: int = 0) -> None:
        """Queue these tokens' forward pass and the copy of its results, and return without waiting.

        `outputs` has one bool per token. By default only the last is an output, or all with `embeddings`.
        A bad batch raises ValueError and changes nothing.
        """
        with self._device.span("decode"):
            self._enqueue(self._check(tokens, outputs, seq_id), seq_id)

    def _enqueue(self, batch: Batch, seq_id: int) -> None:
        self._last = None  # its results are about to be overwritten
        self._results.reserve(len(batch.outputs))
        slot, n_staged = self._slots.acquire(), 0
        try:
            first_cell = seq_id * self._settings.n_ctx
            for micro_batch in batch.split(self._switches.ubatch, self._lengths[seq_id], first_cell):
                staged = slot.write_inputs(n_staged, micro_batch.packed)
                outputs = self._pipeline.enqueue(micro_batch, staged)
                self._enqueue_copies(micro_batch, outputs, seq_id)
                n_staged += len(micro_batch.packed)
        except (KeyboardInterrupt, OutOfDeviceMemoryError):
            self._pipeline.synchronize()  # no one event covers a pass that was cut short
            raise
        slot.guard = self._pipeline.record()
        self._lengths[seq_id] += len(batch.tokens)
        self._last = batch

    def _enqueue_copies(self, micro_batch: MicroBatch, outputs: Outputs, seq_id: int) -> None:
        rows = outputs.rows if self._settings.embeddings else outputs.logits
        is_pooled = self._settings.pooling and micro_batch.is_last
        if rows is None and not is_pooled:
            return
        with self._pipeline.downloading() as stream:
            if rows is not None:
                self._results.enqueue_copy(stream, micro_batch.outputs_before, rows, micro_batch.end)
            if is_pooled:
                last_row = self._pipeline.stages[-1].activations.final[micro_batch.n_tokens - 1]
                pooled = last_row if outputs.mean is None else outputs.mean
                self._pooled.enqueue_copy(stream, seq_id, pooled.view(1, -1), micro_batch.end)

    def synchronize(self) -> None:
        """Wait until everything queued has run. The getters call this, so you need not."""
        self._pipeline.synchronize()

    def get_logits(self) -> torch.Tensor:
        """The last batch's logits, as [outputs, vocabulary]."""
        return self._read("get_logits", "logits", None)

    def get_logits_ith(self, i: int) -> torch.Tensor:
        """The logits after the last batch's token i. A negative i counts back through its outputs."""
        return self._read("get_logits_ith", "logits", operator.index(i))

    def get_embeddings(self) -> torch.Tensor:
        """The last batch's hidden states after the final norm, as [outputs, hidden]."""
        return self._read("get_embeddings", "embeddings", None)

    def get_embeddings_ith(self, i: int) -> torch.Tensor:
        """One row of `get_embeddings`, with i as in `get_logits_ith`."""
        return self._read("get_embeddings_ith", "embeddings", operator.index(i))

    def get_embeddings_seq(self, seq_id: int) -> torch.Tensor:
        """The pooled embedding of a sequence's last batch."""
        with self._device.span("get_embeddings_seq"):
            self._wait_for_results()
            if not self._settings.pooling:
                raise RuntimeError('nothing is pooled: make the Context with embeddings=True, pooling="mean"')
            self._check_sequence(seq_id)
            if not self._lengths[seq_id]:
                raise RuntimeError(f"sequence {seq_id} has no embedding: nothing has been decoded for it")
            return self._pooled.read(seq_id)

    def _read(self, getter: str, wanted: str, i: int | None) -> torch.Tensor:
        with self._device.span(getter):
            self._wait_for_results()
            if wanted != self._output_name:
                embeddings = self._settings.embeddings
                raise RuntimeError(f"there are no {wanted}: this Context was made with {embeddings=}")
            if self._last is None:
                raise RuntimeError(f"there are no {wanted} yet: call decode first")
            if not self._last.outputs:
                raise RuntimeError(f"there are no {wanted}: no token of the last batch was an output")
            rows = slice(len(self._last.outputs)) if i is None else self._last.output_row(i)
            return self._results.read(rows)

    def _wait_for_results(self) -> None:
        if self._switches.sync != "never":
            self.synchronize()  # a profiler bills the whole forward pass to this line

    def _check(self, tokens: object, outputs: object, seq_id: int) -> Batch:
        self._check_sequence(seq_id)
        config, embeddings = self._model.config, self._settings.embeddings
        batch = Batch.checked(tokens, outputs, vocab_size=config.vocab_size, all_by_default=embeddings)
        n_ctx, length = self._settings.n_ctx, self._lengths[seq_id]
        if length + len(batch.tokens) > n_ctx:
            limit = "the model's sliding window" if n_ctx == config.window else "n_ctx"
            raise ValueError(
                f"no room in the context for {len(batch.tokens)} more token(s): sequence {seq_id} holds "
                f"{length}, and {limit} is {n_ctx}"
            )
        return batch

    def _check_sequence(self, seq_id: int) -> None:
        if not hasattr(seq_id, "__index__") or not 0 <= seq_id < self._settings.n_seq:
            raise ValueError(f"seq_id {seq_id!r} is out of range: n_seq is {self._settings.n_seq}")
