"""The host's side of generation. The screen shows this source as it runs, so it fits on a slide."""

from collections.abc import Callable, Iterator

import torch

from streamscope.llama.context import Context

Sample = Callable[[torch.Tensor], int]
Tokens = Iterator[tuple[int, torch.Tensor]]  # each token, and the logits that it was chosen from


def generate(ctx: Context, batch: list[int], sampler: Sample) -> Tokens:
    while True:
        ctx.decode(batch)
        logits = ctx.get_logits_ith(-1)
        token = sampler(logits)
        yield token, logits
        batch = [token]
