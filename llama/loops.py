"""The host's side of generation, four ways. The screen shows this source as it runs.

Each loop uses only the public API, so a copy of it runs in a script of your own.
"""

from collections.abc import Callable, Iterator

import torch

from streamscope.llama.context import Context

Tokens = Iterator[int]
Rounds = Iterator[list[int]]  # one pass can give several tokens
Sample = Callable[[torch.Tensor], int]  # such as a `Sampler`
Work = Callable[[], None]  # whatever the host can do while the device is busy: `--host-work`
Question = Callable[[], bool]  # will another token be wanted after the one that is coming?
Guess = Callable[[list[int]], list[int]]  # from the text so far, the tokens that may come next
Check = Callable[[list[int], torch.Tensor], list[int]]  # gives the guesses to keep, and one token more


def sample_on_host(ctx: Context, batch: list[int], sample: Sample, other_work: Work) -> Tokens:
    while True:
        ctx.decode(batch)
        other_work()
        logits = ctx.get_logits_ith(-1)
        token = sample(logits)
        yield token
        batch = [token]


def sample_on_device(ctx: Context, batch: list[int], other_work: Work) -> Tokens:
    while True:
        ctx.decode(batch)
        other_work()
        token = ctx.sampled_token().wait()
        yield token
        batch = [token]


def run_ahead(ctx: Context, batch: list[int], wants_another: Question, other_work: Work) -> Tokens:
    ctx.decode(batch)
    while True:
        token = ctx.sampled_token()
        if wants_another():
            ctx.decode_sampled_token()
        other_work()
        yield token.wait()


def speculate(
    ctx: Context, text: list[int], batch: list[int], guess: Guess, check: Check, other_work: Work
) -> Rounds:
    while True:
        guesses = guess(text)
        outputs = [False] * (len(batch) - 1)
        outputs += [True] * (1 + len(guesses))
        ctx.decode(batch + guesses, outputs)
        other_work()
        logits = ctx.get_logits()
        tokens = check(guesses, logits)
        text, batch = text + tokens, tokens[-1:]
        ctx.rewind(len(text) - 1)
        yield tokens
