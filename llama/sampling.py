"""Chooses the next token from the logits: on the host, or with kernels on the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from streamscope.kernels.argmax import NO_TOKEN
from streamscope.llama.batch import Inputs
from streamscope.llama.batch_sampler import BatchSampler, Methods, Settings
from streamscope.llama.errors import NonFiniteLogitsError
from streamscope.llama.model import Model
from streamscope.runtime.launch import Launch
from streamscope.runtime.operations import HostBuffer
from streamscope.runtime.stream import Event, Stream
from streamscope.tracing.records import Read

Choose = Callable[[torch.Tensor], int]
Chances = NDArray[np.float64]

# A sampler belongs to no context. By the memory of the logits, it finds the function that records its choice.
recorder_of_logits = WeakKeyDictionary[torch.UntypedStorage, Callable[[Choose, torch.Tensor], int]]()
_TOKEN_CELLS = 4096


@dataclass
class Sampler:
    """`sampler(logits)` is a token: the likeliest one, or with a temperature, one that is drawn at random."""

    temperature: float = 0.0  # the logits are divided by it, so a higher one evens out the chances
    top_k: int = 0  # keep only so many of the likeliest tokens; 0 keeps all
    top_p: float = 1.0  # of those, keep the fewest whose probabilities reach this
    seed: int | None = None  # the same seed makes the same draws

    def __post_init__(self) -> None:
        counts, amounts = (self.top_k, 0 if self.seed is None else self.seed), (self.temperature, self.top_p)
        if not all(isinstance(each, Integral) and int(each) >= 0 for each in counts):
            raise ValueError(f"{self} needs whole numbers of at least 0 for top_k and seed")
        if not all(isinstance(each, Real) for each in amounts) or not (
            0 <= self.temperature < math.inf and 0 < self.top_p <= 1
        ):
            raise ValueError(f"{self} needs temperature >= 0 and 0 < top_p <= 1")
        self.device_seed = int(np.random.default_rng(self.seed).integers(2**31))
        self.restart()

    def restart(self) -> None:
        """Draw the same numbers again, so that two runs of one prompt compare."""
        self._random = np.random.default_rng(self.device_seed)

    def device_settings(self, vocab_size: int) -> tuple[float, float, float, int]:
        """A row of `Settings`, but for its draw. They stay within the range of fp32."""
        if self.temperature == 0:
            return 0, 0, 0, 0
        top_k = int(self.top_k) if self.top_k < vocab_size else 0
        top_p = max(float(self.top_p), 1e-30) if self.top_p < 1 else 0
        return float(min(max(self.temperature, 1e-30), 1e30)), top_k, top_p, self.device_seed

    def __call__(self, logits: torch.Tensor) -> int:
        row = torch.as_tensor(logits).detach().to("cpu", torch.float32)
        if not row.dim() or not 0 < row.numel() == row.shape[-1]:
            raise ValueError(f"a sampler takes one row of logits, not {list(row.shape)}: use get_logits_ith")
        recorder, row = recorder_of_logits.get(row.untyped_storage()), row.flatten()
        return recorder(self._choose, row) if recorder else self._choose(row)

    def _choose(self, logits: torch.Tensor) -> int:
        if self.temperature == 0:
            return best_token(logits)
        ids, chances = self._candidates(logits)
        return int(ids[self.draw(chances)])

    def _candidates(self, logits: torch.Tensor) -> tuple[NDArray[np.intp], Chances]:
        best_token(logits)  # it refuses logits that are not finite
        values, needs_order = logits.numpy(), self.top_k or self.top_p < 1
        ids = _likeliest(values, self.top_k or len(values)) if needs_order else np.arange(len(values))
        chances = _softmax(values[ids], self.temperature)
        n_kept = np.searchsorted(np.cumsum(chances), self.top_p) + 1  # the fewest that reach top_p
        return ids[:n_kept], chances[:n_kept]

    # For speculation. These are not part of the public API.

    def chances(self, logits: torch.Tensor) -> Chances:
        """Each token's probability under these settings, with a temperature above 0."""
        result, (ids, chances) = np.zeros(len(logits)), self._candidates(logits)
        result[ids] = chances / chances.sum()
        return result

    def draw(self, chances: Chances) -> int:
        """An index, by these chances. They need not add up to 1."""
        cumulative = np.cumsum(chances)
        return int(np.searchsorted(cumulative, self.uniform() * cumulative[-1], side="right"))

    def uniform(self) -> float:
        return self._random.random()


def best_token(logits: torch.Tensor) -> int:
    values = logits.numpy()
    best = int(values.argmax())  # the lowest id among ties, and a NaN if there is one
    if not math.isfinite(values[best]):
        raise NonFiniteLogitsError
    return best


class SampledToken:
    """A token that the device will choose, and that a copy will then bring to the host."""

    def __init__(self, cell: HostBuffer, arrived: Event, position: int) -> None:
        self._cell, self._arrived, self._position = cell, arrived, position
        self._on_wait: Callable[[SampledToken], None] | None = None  # a recording listens here

    def wait(self) -> int:
        """Waits for this token alone, and not for what was queued behind it."""
        if self._on_wait:
            self._on_wait(self)
        stream = self._arrived.stream
        with stream.span("token.wait"):
            if stream.n_awaited < self._arrived.place.n_ops:  # a stream runs in order
                self._arrived.synchronize()
            stream.tracer.emit(Read(stream.tracer.now(), "fresh", self._position))
            token = int(self._cell.tensor)
        if token == NO_TOKEN.value:
            raise NonFiniteLogitsError
        return token

    def _if_arrived(self) -> int | None:
        """For the recording, which must never wait or fail."""
        with suppress(RuntimeError):
            if self._arrived.query() and (token := int(self._cell.tensor)) != NO_TOKEN.value:
                return token
        return None


class DeviceSampler:
    """A `Sampler` as kernels that follow the head, so that only 4 bytes are copied to the host."""

    def __init__(self, model: Model, sampler: Sampler, copy: str) -> None:
        self._device, self._copy, self._kernels = model.device, copy, BatchSampler(model, 1)
        *numbers, seed = replace(sampler).device_settings(model.config.vocab_size)
        self._methods, self.token = Methods.of([numbers]), self._kernels.tokens
        self._settings = [self._device.upload(torch.tensor([each]), torch.float32) for each in numbers]
        self._settings.append(self._device.upload(torch.tensor([seed]), torch.int32))
        self._cells = self._new_cells()

    def launches(self, logits: torch.Tensor, inputs: Inputs) -> Iterator[Launch]:
        return self._kernels.launches(logits, Settings._make([*self._settings, inputs.draw]), self._methods)

    def download(self, stream: Stream, position: int) -> SampledToken:
        """Each token gets host memory of its own, since later ones may arrive before it is read."""
        cells = self._cells if len(self._cells) else self._new_cells()
        cell, self._cells = HostBuffer(cells[:1], self._copy != "pageable"), cells[1:]
        stream.copy("token", cell, self.token, blocking=self._copy == "blocking")
        return SampledToken(cell, stream.record(), position)

    def _new_cells(self) -> torch.Tensor:
        return self._device.host_buffer((_TOKEN_CELLS,), torch.int32, pinned=self._copy != "pageable").tensor


def top_candidates(logits: torch.Tensor, count: int) -> list[tuple[int, float]]:
    """The likeliest tokens with the model's own probabilities, before any sampling setting."""
    values = logits.numpy()
    weights = np.exp(values - values.max())
    total = weights.sum()
    return [(int(token), float(weights[token] / total)) for token in _likeliest(values, count)]


def _likeliest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the largest values, largest first, and the lowest id first among ties."""
    # So many blocks each hold a value that reaches `least`. Their maxima are far quicker to search than all.
    maxima = np.maximum.reduceat(values, np.arange(0, len(values), max(1, len(values) // (16 * count))))
    least = np.partition(maxima, -count)[-count] if count < len(maxima) else -np.inf
    ids = np.flatnonzero(values >= least)
    return ids[np.argsort(-values[ids], kind="stable")][:count]


def _softmax(values: NDArray[np.float32], temperature: float) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, which is correct
        weights: NDArray[np.float64] = np.exp((values.astype(np.float64) - values.max()) / temperature)
    return weights / float(weights.sum())
