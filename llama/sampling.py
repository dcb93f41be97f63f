"""Chooses the next token on the host, from logits that a getter has already waited for."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from streamscope.llama.errors import NonFiniteLogitsError


@dataclass
class Sampler:
    """Greedy at temperature 0. Otherwise: temperature, then top-k (0 is off), then top-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    device_seed: int = field(init=False, repr=False)
    _random: np.random.Generator = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise ValueError(f"{self} needs temperature >= 0, top_k >= 0 and 0 < top_p <= 1")
        self.device_seed = int(np.random.default_rng(self.seed).integers(2**31))
        self.restart()

    def restart(self) -> None:
        """Draw the same numbers again, so that two runs of one prompt compare."""
        self._random = np.random.default_rng(self.device_seed)

    def __call__(self, logits: torch.Tensor) -> int:
        values = logits.numpy()
        best = int(values.argmax())  # the lowest id among ties, and a NaN if there is one
        if not math.isfinite(values[best]):
            raise NonFiniteLogitsError
        if self.temperature == 0:
            return best

        needs_order = self.top_k or self.top_p < 1
        ids = _likeliest(values, self.top_k or len(values)) if needs_order else np.arange(len(values))
        cumulative = np.cumsum(_softmax(values[ids], self.temperature))
        cumulative = cumulative[: np.searchsorted(cumulative, self.top_p) + 1]  # the fewest that reach top_p
        return int(ids[np.searchsorted(cumulative, self._random.random() * cumulative[-1], side="right")])


def top_candidates(logits: torch.Tensor, count: int) -> list[tuple[int, float]]:
    """The likeliest tokens with the model's own probabilities, before any sampling setting."""
    values = logits.numpy()
    weights = np.exp(values - values.max())
    total = weights.sum()
    return [(int(token), float(weights[token] / total)) for token in _likeliest(values, count)]


def _likeliest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the largest values, largest first, and the lowest id first among ties."""
    least = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    ids = np.flatnonzero(values >= least)
    return ids[np.argsort(-values[ids], kind="stable")][:count]


def _softmax(values: NDArray[np.float32], temperature: float) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, rightly
        weights: NDArray[np.float64] = np.exp((values.astype(np.float64) - values.max()) / temperature)
    return weights / float(weights.sum())
