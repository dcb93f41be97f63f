"""The host's side of generation. The screen shows this source as it runs, so each loop fits on a slide."""

from collections.abc import Iterator
from typing import Protocol

import torch

from streamscope.llama.generation_context import GenerationContext as Context

Tokens = Iterator[int]


class Host(Protocol):
    def sample(self, logits: torch.Tensor) -> int: ...

    def other_work(self) -> None:
        """Nothing, unless `--host-work` asks for some."""

    def wants_another(self) -> bool:
        """Whether a token will be wanted right after the coming one, unless that one ends the text."""


def sample_on_host(ctx: Context, batch: list[int], host: Host) -> Tokens:
    while True:
        ctx.decode(batch)
        host.other_work()
        logits = ctx.get_logits_ith(-1)
        token = host.sample(logits)
        yield token
        batch = [token]


def sample_on_device(ctx: Context, batch: list[int], host: Host) -> Tokens:
    while True:
        ctx.decode(batch)
        host.other_work()
        token = ctx.sampled_token().wait()
        yield token
        batch = [token]


def run_ahead(ctx: Context, batch: list[int], host: Host) -> Tokens:
    ctx.decode(batch)
    while True:
        token = ctx.sampled_token()
        if host.wants_another():
            ctx.decode_sampled_token()
        host.other_work()
        yield token.wait()


LOOPS = {"host": sample_on_host, "device": sample_on_device, "ahead": run_ahead}
