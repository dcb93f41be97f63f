"""`Context`: `decode` enqueues, and the getters wait. The names and the rules are llama.cpp's."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from streamscope.llama.batch import HEADER_SIZE, Batch
from streamscope.llama.model import Model
from streamscope.llama.settings import Settings
from streamscope.llama.stage import Stage
from streamscope.llama.staging import Slots
from streamscope.runtime.interface import HostBuffer
from streamscope.tracing.records import Switches


class _Results(NamedTuple):
    batch: Batch
    buffer: HostBuffer  # a row per output, once the stream gets there


class Context:
    """A KV cache and a stream, for running a model. Use it from one thread at a time.

    n_ctx       tokens that each sequence can hold
    n_ubatch    a longer batch is cut into micro-batches of this many tokens
    n_seq       independent sequences, chosen by `seq_id`
    embeddings  give the final hidden states in place of logits
    pooling     "mean" or "last": also give one embedding for each sequence
    launch      "eager" or "graph": a token's kernels one by one, or in one call; "auto" suits the device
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
        launch: str = "auto",
    ) -> None:
        self._settings = settings = Settings(n_ctx, n_ubatch, n_seq, embeddings, pooling, launch).resolved(
            model
        )
        self._config = config = model.config
        self._tracer = model.device.tracer
        self._tracer.emit(Switches({"launch": settings.launch}))
        self._stage = Stage(model, range(config.n_layers), settings)
        self._stream = self._stage.stream
        self._output_name = "embeddings" if embeddings else "logits"
        self._slots = Slots(
            model.device,
            n_inputs=(HEADER_SIZE + 2)
            * settings.n_ctx,  # at worst, each token is a micro-batch and an output
            output_width=config.hidden_size if embeddings else config.vocab_size,
        )
        self._pooled = model.device.host_buffer((n_seq, config.hidden_size), torch.float32)
        self.reset()

    def reset(self) -> None:
        """Forget every sequence, and the last batch's results."""
        self._lengths = [0] * self._settings.n_seq
        self._last: _Results | None = None

    def decode(self, tokens: Sequence[int], outputs: Sequence[bool] | None = None, seq_id: int = 0) -> None:
        """Queue these tokens' forward pass and the copy of its results, and return without waiting.

        `outputs` has one bool per token. By default only the last is an output, or all with `embeddings`.
        A bad batch raises ValueError and changes nothing.
        """
        with self._tracer.span("decode"):
            batch = self._check(tokens, outputs, seq_id)
            slot = self._slots.acquire()
            slot.reserve_outputs(len(batch.outputs))

            n_staged = n_results = 0
            first_cell = seq_id * self._settings.n_ctx
            try:
                for micro_batch in batch.split(self._settings.n_ubatch, self._lengths[seq_id], first_cell):
                    results = self._stage.enqueue(
                        micro_batch, slot.write_inputs(n_staged, micro_batch.packed)
                    )
                    rows = results.rows if self._settings.embeddings else results.logits
                    if rows is not None:
                        # The stream runs in order, so this copy starts only when the last kernel is done.
                        self._stream.copy(
                            self._output_name, slot.outputs[n_results : n_results + len(rows)], rows
                        )
                    n_staged += len(micro_batch.packed)
                    n_results += micro_batch.n_outputs
                if self._settings.pooling:
                    last_row = self._stage.activations.final[micro_batch.n_tokens - 1]
                    pooled = last_row if results.mean is None else results.mean
                    self._stream.copy("pooled embedding", self._pooled[seq_id : seq_id + 1], pooled)
            finally:
                slot.guard = self._stream.record()

            self._lengths[seq_id] += len(batch.tokens)
            self._last = _Results(batch, slot.outputs[:n_results])

    def synchronize(self) -> None:
        """Wait until everything queued has run. The getters call this, so you need not."""
        self._stream.synchronize()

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
        with self._tracer.span("get_embeddings_seq"):
            self.synchronize()
            if not self._settings.pooling:
                raise RuntimeError('nothing is pooled: make the Context with embeddings=True, pooling="mean"')
            self._check_sequence(seq_id)
            if not self._lengths[seq_id]:
                raise RuntimeError(f"sequence {seq_id} has no embedding: nothing has been decoded for it")
            return _own_copy(self._pooled, seq_id)

    def _read(self, getter: str, wanted: str, i: int | None) -> torch.Tensor:
        with self._tracer.span(getter):
            self.synchronize()  # a profiler bills the whole forward pass to this line
            if wanted != self._output_name:
                embeddings = self._settings.embeddings
                raise RuntimeError(f"there are no {wanted}: this Context was made with {embeddings=}")
            if self._last is None:
                raise RuntimeError(f"there are no {wanted} yet: call decode first")
            batch, buffer = self._last
            if not batch.outputs:
                raise RuntimeError(f"there are no {wanted}: no token of the last batch was an output")
            return _own_copy(buffer, slice(None) if i is None else batch.output_row(i))

    def _check(self, tokens: object, outputs: object, seq_id: int) -> Batch:
        self._check_sequence(seq_id)
        batch = Batch.checked(
            tokens, outputs, vocab_size=self._config.vocab_size, all_by_default=self._settings.embeddings
        )
        n_ctx, length = self._settings.n_ctx, self._lengths[seq_id]
        if length + len(batch.tokens) > n_ctx:
            limit = "the model's sliding window" if n_ctx == self._config.window else "n_ctx"
            raise ValueError(
                f"no room in the context for {len(batch.tokens)} more token(s): sequence {seq_id} holds "
                f"{length}, and {limit} is {n_ctx}"
            )
        return batch

    def _check_sequence(self, seq_id: int) -> None:
        if not hasattr(seq_id, "__index__") or not 0 <= seq_id < self._settings.n_seq:
            raise ValueError(f"seq_id {seq_id!r} is out of range: n_seq is {self._settings.n_seq}")


def _own_copy(buffer: HostBuffer, rows: int | slice) -> torch.Tensor:
    # Through NumPy: torch would copy on its thread pool, which then spins on the cores that `cpu` needs.
    return torch.from_numpy(buffer.tensor.numpy()[rows].copy())
