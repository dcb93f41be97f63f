"""Sampling on the device, for a batch in which each row has settings of its own."""

from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

import torch

from streamscope.kernels.argmax import argmax
from streamscope.kernels.cutoff import Search, cutoff
from streamscope.kernels.draw import draw, weigh
from streamscope.llama.model import Model
from streamscope.runtime.launch import Label, Launch


class Settings(NamedTuple):
    """In device memory, with an entry for each row. The first three are fp32, and 0 turns them off."""

    temperatures: torch.Tensor
    top_ks: torch.Tensor
    top_ps: torch.Tensor
    seeds: torch.Tensor
    draws: torch.Tensor  # which of its seed's random numbers the row takes


class Methods(NamedTuple):
    """Whether any row needs each of these. Only their kernels are launched."""

    temperature: bool
    top_k: bool
    top_p: bool

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> "Methods":
        """From each row's settings."""
        return cls(*(any(row[i] for row in rows) for i in range(3)))


class BatchSampler:
    def __init__(self, model: Model, n_rows: int) -> None:
        empty, n_logits, self._tiles = model.device.empty, model.config.vocab_size, model.tiles
        self.tokens = empty((n_rows,), torch.int32)  # the result
        self._weights = empty((n_rows, n_logits), torch.float32)
        self._search = Search(*starmap(empty, Search.layout(n_rows, n_logits, model.tiles)))

    def launches(self, logits: torch.Tensor, s: Settings, methods: Methods) -> Iterator[Launch]:
        tokens, weights = self.tokens[: len(logits)], self._weights[: len(logits)]
        search, tiles = self._search, self._tiles
        yield argmax(Label("argmax"), tokens, logits, tiles)
        if methods.temperature:
            yield weigh(Label("temperature"), weights, logits, tokens, s.temperatures, tiles)
            if methods.top_k:
                yield from cutoff(Label("top-k"), weights, logits, search, s.top_ks, tiles, by_weight=False)
            if methods.top_p:
                yield from cutoff(Label("top-p"), weights, logits, search, s.top_ps, tiles, by_weight=True)
            yield draw(Label("draw"), tokens, weights, s.temperatures, s.seeds, s.draws, tiles)
