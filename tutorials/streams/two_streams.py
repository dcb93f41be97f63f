"""Two streams, events and pipeline parallelism. The page of the same name explains what this prints."""

from collections.abc import Mapping
from typing import Any

from streamscope.analysis.breakdown import Breakdown, breakdown
from streamscope.analysis.steps import step
from streamscope.tutorials.conclusions import Claims, clearly_less, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson

PROMPT = "stream queue kernel event " * 64


def at_once(totals: Breakdown) -> float:
    """How many streams were working, while any was."""
    return sum(totals.streams.values()) / totals.busy


def prompt_of(result: Result) -> Breakdown:
    return breakdown(step(result.recording, 0))


def show(heading: str, runs: Mapping[Any, Breakdown]) -> None:
    rows = [(str(name), f"{at_once(each):.2f}", each.duration) for name, each in runs.items()]
    table((heading, "streams at once", "time"), *rows)


def main() -> None:
    lab = Lab(__doc__, threads=1)  # on cpu, each stream gets one worker: a small GPU of its own
    one, two = (lab.generate(PROMPT, n_tokens=10, ubatch=64, stages=stages) for stages in (1, 2))

    print(f"1. A prompt of {prompt_of(one).n_tokens} tokens, in micro-batches of 64\n")
    show("stages", {1: prompt_of(one), 2: prompt_of(two)})
    print("2. Each token after it\n")
    show("stages", {1: one.typical, 2: two.typical})
    print("3. The copy on a stream of its own\n")
    copies = {is_on: lab.generate("Hi", n_tokens=10, copy_stream=is_on).typical for is_on in (False, True)}
    show("copy stream", copies)
    conclude(claims(one, two) | {"The copy overlaps with nothing.": at_once(copies[True]) < 1.02})


def claims(one: Result, two: Result) -> Claims:
    return {
        "During the prompt, both stages work at once.": at_once(prompt_of(two)) > 1.3,
        "So the prompt takes less time.": clearly_less(prompt_of(two).duration, prompt_of(one).duration),
        "For each token after it, only one works at a time.": at_once(two.typical) < 1.02,
    }


if __name__ == "__main__":
    run_lesson(main)
