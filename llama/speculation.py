"""Speculative decoding: which guesses to keep, and how many to make.

A token's time goes to reading the weights, and a pass of four tokens reads them only once. So something
cheap guesses three, and one pass gives the model's own logits after each. A right guess is a free token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from streamscope.llama.sampling import Chances, Sampler, best_token

# What more rows add to a pass, in passes. A CPU takes four at a time, and the first four are nearly free.
_COST_OF_FOUR_ROWS, _COST_OF_FOUR_MORE = 0.05, 0.15
_MEMORY = 0.93  # a round counts so much less with each later one
_MOST_GUESSES, _LONGEST_REST = 7, 64


class Guess(NamedTuple):
    token: int
    chances: Chances | None = None  # by which it was drawn. None if no other could have been guessed


def accept_or_reject(guesses: Sequence[Guess], logits: torch.Tensor, sampler: Sampler) -> list[int]:
    """The guesses that are kept, and one token more. Row i of the logits is for the place of guess i.

    Each token has exactly the chance that the sampler alone would give it, however bad the guesses are.
    """
    kept: list[int] = []
    for (token, q), row in zip(guesses, logits, strict=False):
        if sampler.temperature == 0:
            if (best := best_token(row)) != token:
                return [*kept, best]
        else:
            p = sampler.chances(row)
            q = np.eye(1, len(p), token)[0] if q is None else q
            # The draft offers this token with the chance q, and the model wants p. So keep p / q of them.
            if sampler.uniform() * q[token] >= p[token]:
                # What is missing now is where the model wants more than the draft offers.
                missing = np.maximum(p - q, 0)
                return [*kept, sampler.draw(missing if missing.any() else p)]
        kept.append(token)
    return [*kept, sampler(logits[len(kept)])]


class GuessCount:
    """Chooses the number of guesses that is expected to give most tokens for their cost.

    It looks at no clock, so that a seed gives the same text on every run.
    """

    def __init__(self, cost_of_a_guess: float) -> None:
        self.cost = cost_of_a_guess  # in passes of the model
        self._n_kept, self._n_judged = 3.0, 4.0  # a hopeful start, which a few rounds outweigh
        self._rest, self._n_rested = 2, 0

    def choose(self) -> int:
        rate = self._n_kept / self._n_judged

        def speed(n: int) -> float:
            """A guess counts only if all before it were kept."""
            rows = _COST_OF_FOUR_ROWS + n // 4 * _COST_OF_FOUR_MORE if n else 0
            return sum(rate**i for i in range(n + 1)) / (1 + n * self.cost + rows)

        if best := max(range(_MOST_GUESSES + 1), key=speed):
            return best
        # Guessing does not pay. The text may become easier, so try one now and then.
        self._n_rested += 1
        return int(self._n_rested > self._rest)

    def note(self, n_guessed: int, n_kept: int) -> None:
        self._n_kept = _MEMORY * self._n_kept + n_kept
        self._n_judged = _MEMORY * self._n_judged + min(n_guessed, n_kept + 1)  # none after a wrong one
        if self._n_rested:
            self._rest, self._n_rested = 1 if n_kept else min(_LONGEST_REST, 3 * self._rest), 0
