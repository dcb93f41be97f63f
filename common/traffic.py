"""The traffic that `serve` can make for itself, so that it needs no client to be worth watching."""

from typing import NamedTuple


class Visit(NamedTuple):
    after_steps: int  # since the visit before. Steps and not seconds, so that every machine sees the same
    question: str
    max_tokens: int
    system: str | None = None


class Traffic(NamedTuple):
    shows: str
    visits: list[Visit]


_QUESTIONS = {
    "Why is the sky blue?": 20,
    "Name three rivers.": 8,
    "What is a queue?": 16,
    "How do bees make honey?": 24,
    "Count to five.": 6,
    "Why do cats purr?": 14,
    "What is a GPU?": 10,
    "How do I boil an egg?": 18,
}
_TOPICS = ("volcanoes", "chess", "the moon", "bread", "trains", "whales", "rain", "music")
_HOUSE_RULES = (
    "You are the help desk of a small town library. It opens at nine and closes at six, from Monday to "
    "Saturday. A book may be borrowed for three weeks, and renewed twice. A late book costs ten cents a day. "
    "The reading room is upstairs, and the children's books are by the door. Answer in one short sentence."
)
_AT_THE_DESK = (
    "When do you open?",
    "How long can I keep a book?",
    "Where is the reading room?",
    "What does a late book cost?",
    "Are you open on Saturday?",
)
_DIARY = " ".join(f"On day {day} the ship sailed {day % 7 + 20} miles." for day in range(1, 101))

_ONE_BY_ONE = [Visit(3, *each) for each in _QUESTIONS.items()]
_MORE = [Visit(0, f"Tell me about {each}.", 12 + 5 * i) for i, each in enumerate(_TOPICS)]
_MORE += [Visit(0, f"Write a line on {each}.", 40 - 4 * i) for i, each in enumerate(_TOPICS)]

TRAFFIC = {
    "trickle": Traffic("a request every few steps joins the batch", _ONE_BY_ONE),
    "burst": Traffic(
        "24 requests at once, more than a batch holds",
        [each._replace(after_steps=0) for each in _ONE_BY_ONE] + _MORE,
    ),
    "shared": Traffic(
        "one long system prompt, whose blocks are shared",
        [Visit(3, each, 14, _HOUSE_RULES) for each in _AT_THE_DESK],
    ),
    "long": Traffic(
        "one very long prompt, among short ones",
        [*_ONE_BY_ONE[0:4:3], Visit(4, f"{_DIARY} What is this text about?", 12)],
    ),
    "growing": Traffic(
        "long answers, which outgrow --cache-tokens 144",
        [Visit(2, f"Write an essay on {each}.", 28) for each in _TOPICS[:3]],
    ),
}
