"""Runs a generation loop to its end: decides when to stop, keeps the time, and reports each token."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from streamscope.llama.context import Context
from streamscope.llama.loops import run_ahead, sample_on_device, sample_on_host
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.text.tokenizer import Prompt, Vocabulary
from streamscope.llama.trace import describe_token
from streamscope.tracing.records import Discarded, StepBegan, Stopped, StopReason


@dataclass
class Generation:
    """One answer. The context may already hold the first part of the prompt."""

    ctx: Context
    vocabulary: Vocabulary
    prompt: Prompt
    stop_ids: frozenset[int]
    max_tokens: int
    will_pause_after: Callable[[int], bool] = lambda n_tokens: False  # then nothing is queued ahead

    tokens: list[int] = field(default_factory=list, init=False)
    text: str = field(default="", init=False)
    stop: StopReason | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._device, self._tracer = self.ctx.device, self.ctx.device.tracer
        self._n_prefilled = len(self.prompt.ids) - self.ctx.lengths[0]
        self._text_stream = TextStream(self.vocabulary, self.prompt.ids if self.prompt.is_continued else ())
        self._loop: Iterator[int] | None = None
        self._logits: torch.Tensor | None = None
        self._durations: list[int] = []  # without the caller's time between tokens

    def __iter__(self) -> Iterator[str]:
        """A piece of text for each token, which may be empty."""
        while self.stop is None:
            loop = self._loop or self._start_loop()
            begin, tracer = time.monotonic_ns(), self._tracer
            tracer.emit(StepBegan(tracer.now(), self._position, 0 if self.tokens else self._n_prefilled))
            self._logits = None
            token = next(loop)
            token_time = tracer.now()

            self.tokens.append(token)
            reason = self._reason_to_stop()
            piece = "" if reason == "eos" else self._text_stream.push(token)
            if reason:
                piece += self._text_stream.finish()
            self.text += piece
            tracer.emit(partial(describe_token, self.vocabulary, token_time, token, piece, self._logits))
            if reason:
                self.end(reason)
            elif self.ctx.params.switches.sample == "ahead" and self.ctx.lengths[0] < self._position:
                self._loop = None  # it has not queued the next token, so it must start again
            self._durations.append(time.monotonic_ns() - begin)
            yield piece

    def pause(self) -> None:
        """Leave nothing queued, and the cache holding every token but the last, which has not been fed."""
        self._loop = None
        self.ctx.drain()
        if self.tokens and self.ctx.lengths[0] == self._position:
            self._tracer.emit(Discarded(self._tracer.now(), self._position))
            self.ctx.lengths[0] -= 1  # not `rewind`, after which a sampler would draw other numbers

    def end(self, reason: StopReason) -> None:
        self.pause()
        self.stop = reason
        self.text += self._text_stream.finish()  # an answer that is cut off may have text that was held back
        self._tracer.emit(Stopped(self._tracer.now(), reason))

    @property
    def prefill_tok_s(self) -> float:
        return self._n_prefilled * 1e9 / self._durations[0]

    @property
    def decode_tok_s(self) -> float | None:
        """None if the prompt's own pass gave the only token."""
        later = self._durations[1:]
        return len(later) * 1e9 / sum(later) if later else None

    # What the loops call

    def _sample(self, logits: torch.Tensor) -> int:
        # Finding the candidates takes a third of a fast GPU's token, so they go with the detailed tokens.
        self._logits = logits if self._tracer.times_each_kernel else None
        with self._device.span("sample", "sample"):
            return self.ctx.sampler(logits)

    def _other_work(self) -> None:
        if milliseconds := self.ctx.params.switches.host_work:
            with self._device.span("other_work", "work"):
                time.sleep(milliseconds / 1000)  # computing would take a core from the cpu device

    def _wants_another(self) -> bool:
        n_tokens = len(self.tokens) + 1
        return not (self._limit_after(n_tokens) or self.will_pause_after(n_tokens))

    # Where the answer stands

    @property
    def _position(self) -> int:
        """The position of the next token."""
        return len(self.prompt.ids) + len(self.tokens)

    def _start_loop(self) -> Iterator[int]:
        batch = self.tokens[-1:] or self.prompt.ids[self.ctx.lengths[0] :]  # what the cache does not hold yet
        loops: dict[str, tuple[Callable[..., Iterator[int]], tuple[object, ...]]] = {
            "host": (sample_on_host, (self._sample, self._other_work)),
            "device": (sample_on_device, (self._other_work,)),
            "ahead": (run_ahead, (self._wants_another, self._other_work)),
        }
        loop, callbacks = loops[self.ctx.params.switches.sample]
        self._tracer.follow(loop)
        self._loop = loop(self.ctx, batch, *callbacks)
        return self._loop

    def _reason_to_stop(self) -> StopReason | None:
        return "eos" if self.tokens[-1] in self.stop_ids else self._limit_after(len(self.tokens))

    def _limit_after(self, n_tokens: int) -> StopReason | None:
        if n_tokens >= self.max_tokens:
            return "length"
        return "context" if len(self.prompt.ids) + n_tokens > self.ctx.params.n_ctx else None
