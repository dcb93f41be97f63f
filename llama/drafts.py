"""The two ways to guess: look the last tokens up in the text, or ask a smaller model."""

import copy
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Protocol

from streamscope.common.switches import Switches
from streamscope.llama.context import Context
from streamscope.llama.errors import NonFiniteLogitsError
from streamscope.llama.loading.memory import weight_bytes
from streamscope.llama.model import Model
from streamscope.llama.sampling import Sampler, best_token
from streamscope.llama.speculation import Guess
from streamscope.llama.trace import DraftTracer

_BEYOND_THE_WEIGHTS = 1.6  # a small model's token takes longer than reading its weights


class Draft(Protocol):
    @property
    def cost(self) -> float:
        """Of a guess, in passes of the model."""

    def guess(self, text: list[int], n: int) -> list[Guess]:
        """At most n tokens that may follow."""


class Lookup:
    """An answer often repeats its prompt. So guess what followed the last tokens when they were last seen."""

    cost = 0.0

    def guess(self, text: list[int], n: int) -> list[Guess]:
        letters = "".join(map(chr, text))  # one for each token, so that `str` does the searching
        for length in (4, 3, 2):
            if (start := letters.rfind(letters[-length:], 0, -1)) >= 0:
                return [Guess(token) for token in text[start + length :][:n]]
        return []


class DraftModel:
    """It has a cache and a stream of its own."""

    def __init__(self, model: Model, target: Context) -> None:
        (device := copy.copy(model.device)).trace(DraftTracer(model.device.tracer))
        self._target, self._held = target, list[int]()  # the tokens that are in its cache
        model = replace(model, device=device)
        self._ctx = Context(model, n_ctx=target.params.n_ctx, _switches=self._switches(model))

    @property
    def cost(self) -> float:
        ours, theirs = (
            sum(weight_bytes(each.config, each.dtype, each.quantization).values())
            for each in (self._ctx.model, self._target.model)
        )
        return _BEYOND_THE_WEIGHTS * ours / theirs

    def _switches(self, model: Model) -> Switches:
        """To judge a guess that was drawn at random, the host needs its logits. So it waits for each."""
        sample = "host" if self._target.sampler.temperature else self._target.params.switches.draft_sample
        return Switches(launch="graph", sample=sample, fuse=True, weights=model.quantization)

    def follow_switches(self) -> None:
        if (wanted := self._switches(self._ctx.model)).sample != self._ctx.params.switches.sample:
            self._ctx.switch(wanted)

    def guess(self, text: list[int], n: int) -> list[Guess]:
        ctx, guesses = self._ctx, []
        if (n := min(n, ctx.params.n_ctx - len(text) + 1)) < 1:
            return []
        # Forget the guesses that were wrong. The last token is always fed, for its logits.
        pairs = zip(self._held, text[:-1], strict=False)
        ctx.rewind(n_right := sum(takewhile(bool, (old == new for old, new in pairs))))
        self._held = text[:n_right]
        with suppress(NonFiniteLogitsError):  # a broken draft only has no guesses
            if ctx.params.switches.sample == "ahead":
                guesses = guess_ahead(ctx, text[n_right:], n)
            else:
                guesses = guess_on_host(ctx, text[n_right:], n, self._target.sampler)
        self._held = text + [each.token for each in guesses[:-1]]
        return guesses


def guess_ahead(ctx: Context, batch: list[int], n: int) -> list[Guess]:
    """Each guess goes from the device's sampler straight into the next pass. The host waits once."""
    ctx.decode(batch)
    tokens = [ctx.sampled_token()]
    while len(tokens) < n:
        ctx.decode_sampled_token()
        tokens.append(ctx.sampled_token())
    last = tokens.pop().wait()  # a stream runs in order, so the others have arrived too
    return [*(Guess(each.wait()) for each in tokens), Guess(last)]


def guess_on_host(ctx: Context, batch: list[int], n: int, sampler: Sampler) -> list[Guess]:
    """The host waits n times, and the device is idle after each."""
    guesses: list[Guess] = []
    while len(guesses) < n:
        ctx.decode(batch)
        logits = ctx.get_logits_ith(-1)
        chances = sampler.chances(logits) if sampler.temperature else None
        guesses.append(Guess(best_token(logits) if chances is None else sampler.draw(chances), chances))
        batch = [guesses[-1].token]
    return guesses
