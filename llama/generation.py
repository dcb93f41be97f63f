"""Runs a generation loop to its end: decides when to stop, keeps the time, and reports each token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from time import monotonic_ns

import torch

from streamscope.llama import loops
from streamscope.llama.context import Context
from streamscope.llama.sampling import Sampler, top_candidates
from streamscope.llama.tokenizer import Prompt, TextStream, Vocabulary
from streamscope.tracing.records import Stopped, StopReason, Token
from streamscope.tracing.tracer import Tracer

_CANDIDATES = 5


@dataclass
class Generation:
    ctx: Context
    vocabulary: Vocabulary
    prompt: Prompt
    sampler: Sampler
    stop_ids: frozenset[int]
    max_tokens: int
    n_ctx: int
    tracer: Tracer

    tokens: list[int] = field(default_factory=list, init=False)
    stop: StopReason | None = field(default=None, init=False)
    _durations: list[int] = field(
        default_factory=list, init=False
    )  # without the caller's time between tokens

    def __iter__(self) -> Iterator[str]:
        """A piece of text for each token, which may be empty."""
        text = TextStream(self.vocabulary, self.prompt.ids if self.prompt.is_continued else ())
        loop = loops.generate(self.ctx, self.prompt.ids, self._sample)
        while self.stop is None:
            begin = monotonic_ns()
            token, logits = next(loop)
            end = monotonic_ns()
            self._durations.append(end - begin)
            self.tokens.append(token)
            self.stop = self._reason_to_stop()
            piece = "" if self.stop == "eos" else text.push(token)
            if self.stop:
                piece += text.held_text()
            self.tracer.emit(partial(self._describe, end, token, piece, logits))
            if self.stop:
                self.tracer.emit(Stopped(monotonic_ns(), self.stop))
            yield piece

    @property
    def prefill_tok_s(self) -> float:
        return len(self.prompt.ids) * 1e9 / self._durations[0]

    @property
    def decode_tok_s(self) -> float | None:
        """None if the prompt's own pass gave the only token."""
        later = self._durations[1:]
        return len(later) * 1e9 / sum(later) if later else None

    def _sample(self, logits: torch.Tensor) -> int:
        with self.tracer.span("sample"):
            return self.sampler(logits)

    def _reason_to_stop(self) -> StopReason | None:
        if self.tokens[-1] in self.stop_ids:
            return "eos"
        if len(self.tokens) >= self.max_tokens:
            return "length"
        return "context" if len(self.prompt.ids) + len(self.tokens) > self.n_ctx else None

    def _describe(self, time: int, token: int, piece: str, logits: torch.Tensor) -> Token:
        candidates = [(self.vocabulary.spell(each), p) for each, p in top_candidates(logits, _CANDIDATES)]
        return Token(time, token, piece, candidates)
