"""Exercise: accept or reject a draft's guesses.

Return the guesses that you keep, and one more token. Each token must have exactly the model's chances,
and you must keep as many guesses as that allows.

`streamscope check` on this file grades it. It may have any name.
"""

from random import Random


def draw(weights: list[float], chance: Random) -> int:
    """A token, with a chance in proportion to its weight."""
    return chance.choices(range(len(weights)), weights)[0]


def accept_guesses(
    guesses: list[int],  # guess i was drawn from q[i]
    q: list[list[float]],  # the draft's chance of each token, in each guess's place
    p: list[list[float]],  # the model's, in those places and in one more
    chance: Random,  # chance.random() is from 0 to 1
) -> list[int]:
    return [*guesses, draw(p[-1], chance)]  # TODO: this believes every guess


if __name__ == "__main__":
    print(accept_guesses([1], [[0.2, 0.8]], [[0.6, 0.4], [0.5, 0.5]], Random()))
