"""Runs a generation loop to its end: decides when to stop, keeps the time, and reports each token."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from streamscope.llama.context import Context
from streamscope.llama.drafts import Draft
from streamscope.llama.loops import Rounds, run_ahead, sample_on_device, sample_on_host, speculate
from streamscope.llama.speculation import Guess, GuessCount, accept_or_reject
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.text.tokenizer import Prompt, Vocabulary
from streamscope.llama.trace import describe_token
from streamscope.tracing.records import Discarded, Guessed, StepBegan, Stopped, StopReason


@dataclass
class Generation:
    """One answer. The context may already hold the first part of the prompt."""

    ctx: Context
    vocabulary: Vocabulary
    prompt: Prompt
    stop_ids: frozenset[int]
    max_tokens: int
    drafts: Mapping[str, Draft] = field(default_factory=dict)  # by the value of the `draft` switch
    will_pause_after: Callable[[int], bool] = lambda n_tokens: False  # then nothing is queued ahead

    tokens: list[int] = field(default_factory=list, init=False)
    text: str = field(default="", init=False)
    stop: StopReason | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._device, self._tracer = self.ctx.device, self.ctx.device.tracer
        self._n_prefilled = len(self.prompt.ids) - self.ctx.lengths[0]
        self._text_stream = TextStream(self.vocabulary, self.prompt.ids if self.prompt.is_continued else ())
        self._loop: Rounds | None = None
        self._logits: list[torch.Tensor] = []  # for this step's tokens, if their candidates are wanted
        self._guesses, self._guessed_at, self._counts = list[Guess](), 0, dict[str, GuessCount]()
        self._durations: list[int] = []  # of each step, without the caller's time between them

    def __iter__(self) -> Iterator[str]:
        """A piece of text for each step, which may be empty."""
        while self.stop is None:
            loop = self._loop or self._start_loop()
            begin, tracer = time.monotonic_ns(), self._tracer
            tracer.emit(StepBegan(tracer.now(), self._position, 0 if self.tokens else self._n_prefilled))
            self._logits, n_shown = [], len(self.text)
            for i, token in enumerate(next(loop)):
                if reason := self._take(token, self._logits[i] if self._logits else None):
                    self.end(reason)
                    break
            if self.ctx.params.switches.sample == "ahead" and self.ctx.lengths[0] < self._position:
                self._loop = None  # it has not queued the next token, so it must start again
            self._durations.append(time.monotonic_ns() - begin)
            yield self.text[n_shown:]

    def _take(self, token: int, logits: torch.Tensor | None) -> StopReason | None:
        token_time = self._tracer.now()
        self.tokens.append(token)
        reason = self._reason_to_stop()
        piece = "" if reason == "eos" else self._text_stream.push(token)
        if reason:
            piece += self._text_stream.finish()
        self.text += piece
        self._tracer.emit(partial(describe_token, self.vocabulary, token_time, token, piece, logits))
        return reason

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
        return (len(self.tokens) - 1) * 1e9 / sum(later) if later else None

    @property
    def tokens_per_pass(self) -> float | None:
        """After the prompt's."""
        return (len(self.tokens) - 1) / n_passes if (n_passes := len(self._durations) - 1) else None

    # What the loops call

    def _sample(self, logits: torch.Tensor) -> int:
        # Finding the candidates takes a third of a fast GPU's token, so they go with the detailed tokens.
        self._logits = [logits] if self._tracer.times_each_kernel else []
        with self._device.span("sample", "sample"):
            return self.ctx.sampler(logits)

    def _guess(self, draft: Draft, count: GuessCount, text: list[int]) -> list[int]:
        """Not with the prompt, whose token should come soon, and never past a limit."""
        room = min(self.max_tokens - len(self.tokens) - 1, self.ctx.params.n_ctx - len(text))
        self._guesses = []
        if self.tokens and (n := min(room, self.ctx.params.switches.draft_tokens or count.choose())) > 0:
            with self._device.span("guess", "enqueue" if count.cost else "work"):
                self._guesses = draft.guess(text, n)
        self._guessed_at = self._tracer.now()
        return [each.token for each in self._guesses]

    def _check(self, count: GuessCount, guesses: list[int], logits: torch.Tensor) -> list[int]:
        self._logits = list(logits) if self._tracer.times_each_kernel else []
        with self._device.span("check", "sample"):
            tokens = accept_or_reject(self._guesses, logits, self.ctx.sampler)
        if guesses:
            count.note(len(guesses), len(tokens) - 1)
        n_kept = len(tokens) - 1
        if stops := [i for i, token in enumerate(tokens) if token in self.stop_ids]:
            tokens, n_kept = tokens[: stops[0] + 1], min(n_kept, stops[0] + 1)
        if guesses and self._tracer.is_recording:
            self._tracer.emit(Guessed(self._guessed_at, [*map(self.vocabulary.spell, guesses)], n_kept))
        return tokens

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

    def _start_loop(self) -> Rounds:
        batch = self.tokens[-1:] or self.prompt.ids[self.ctx.lengths[0] :]  # what the cache does not hold yet
        if (name := self.ctx.params.switches.draft) != "none":
            draft = self.drafts[name]
            count = self._counts.setdefault(name, GuessCount(draft.cost))
            guess, check = partial(self._guess, draft, count), partial(self._check, count)
            self._tracer.follow(speculate)
            self._loop = speculate(
                self.ctx, self.prompt.ids + self.tokens, batch, guess, check, self._other_work
            )
            return self._loop
        loops: dict[str, tuple[Callable[..., Iterator[int]], tuple[object, ...]]] = {
            "host": (sample_on_host, (self._sample, self._other_work)),
            "device": (sample_on_device, (self._other_work,)),
            "ahead": (run_ahead, (self._wants_another, self._other_work)),
        }
        loop, callbacks = loops[self.ctx.params.switches.sample]
        self._tracer.follow(loop)
        self._loop = ([token] for token in loop(self.ctx, batch, *callbacks))
        return self._loop

    def _reason_to_stop(self) -> StopReason | None:
        return "eos" if self.tokens[-1] in self.stop_ids else self._limit_after(len(self.tokens))

    def _limit_after(self, n_tokens: int) -> StopReason | None:
        if n_tokens >= self.max_tokens:
            return "length"
        return "context" if len(self.prompt.ids) + n_tokens > self.ctx.params.n_ctx else None
