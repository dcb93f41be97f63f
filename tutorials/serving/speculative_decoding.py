"""Speculative decoding. The page of the same name explains what this prints."""

from statistics import median
from time import perf_counter_ns

from streamscope.analysis.guesses import speculation
from streamscope.common.defaults import DEFAULT_PROMPT
from streamscope.llama import Context
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson

SIZES = (1, 2, 4, 8)
COPYING = (
    "Repeat this text exactly:\n\nThe library opens at nine and closes at six. A book may be borrowed for "
    "three weeks, and it can be renewed twice. The reading room is upstairs, and the maps are in the cellar."
)


def pass_times(lab: Lab) -> dict[int, float]:
    times: dict[int, list[int]] = {n: [] for n in SIZES}
    with Context(lab.model) as ctx:
        for n in SIZES * 9:
            ctx.reset()
            begin = perf_counter_ns()
            ctx.decode([1] * n, outputs=[True] * n)
            ctx.get_logits()
            times[n].append(perf_counter_ns() - begin)
    return {n: median(each) for n, each in times.items()}


def tokens_per_pass(result: Result) -> float:
    found = speculation(result.recording, 0, result.recording.horizon)
    return found.tokens_per_pass if found else 1


def time_per_token(result: Result) -> float:
    tokens = result.recording.tokens
    return (tokens[-1].time - tokens[0].time) / (len(tokens) - 1)


def main() -> None:
    lab = Lab(__doc__)
    print("1. One pass, with the logits after each of its tokens\n")
    times = pass_times(lab)
    table(("tokens", "the pass"), *((str(n), time) for n, time in times.items()))

    print("2. Guesses that are looked up in the text so far\n")
    rows: list[tuple[str | float, ...]] = [("prompt", "draft", "tokens a pass", "for each token")]
    results = []
    for name, prompt in [("repeat a text", COPYING), ("a question", DEFAULT_PROMPT)]:
        for draft in ("none", "lookup"):
            results.append(result := lab.generate(prompt, 36, draft=draft))
            rows.append((name, draft, f"{tokens_per_pass(result):.1f}", time_per_token(result)))
    table(*rows)
    conclude({"Four tokens cost less than two single ones.": times[4] < 2 * times[1]} | claims(*results[:2]))


def claims(plain: Result, guessing: Result) -> Claims:
    return {
        "The text is the same.": plain.text == guessing.text,
        "Where the answer repeats the prompt, a pass gives several tokens.": tokens_per_pass(guessing) > 2,
        "That makes it faster.": time_per_token(guessing) < 0.8 * time_per_token(plain),
    }


if __name__ == "__main__":
    run_lesson(main)
