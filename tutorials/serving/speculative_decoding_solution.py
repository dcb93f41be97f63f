"""Solution: accept or reject a draft's guesses."""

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
    for i, guess in enumerate(guesses):
        if chance.random() >= p[i][guess] / q[i][guess]:
            missing = [max(0.0, wanted - offered) for wanted, offered in zip(p[i], q[i], strict=True)]
            return [*guesses[:i], draw(missing, chance)]
    return [*guesses, draw(p[-1], chance)]


if __name__ == "__main__":
    print(accept_guesses([1], [[0.2, 0.8]], [[0.6, 0.4], [0.5, 0.5]], Random()))
