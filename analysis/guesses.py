"""How well speculation did."""

from typing import NamedTuple

from streamscope.analysis.steps import step, step_number_at
from streamscope.tracing.recording import Recording


class Speculation(NamedTuple):
    passes: int  # of the model itself, without those for prompts
    tokens_per_pass: float
    guessed: int
    kept: int
    acceptance: float  # the share of the guesses that were kept


def speculation(recording: Recording, begin: int, end: int) -> Speculation | None:
    """Over the steps that had given their tokens by the end."""
    if not recording.guesses.first_between(begin, end):
        return None
    numbers = range(step_number_at(recording, begin), step_number_at(recording, end) + 1)
    done = [
        each for n in numbers if (each := step(recording, n)).tokens and begin <= each.tokens[-1].time <= end
    ]
    passes, rounds = (
        [each for each in done if not each.n_prompt_tokens],
        [s.guessed for s in done if s.guessed],
    )
    n_guessed, n_kept = sum(len(each.texts) for each in rounds), sum(each.n_kept for each in rounds)
    per_pass = sum(len(each.tokens) for each in passes) / max(1, len(passes))
    return Speculation(len(passes), per_pass, n_guessed, n_kept, n_kept / max(1, n_guessed))
