"""Two streams, events and pipeline parallelism. The page of the same name explains what this prints."""

from streamscope.common.units import duration
from streamscope.tracing.analysis.breakdown import Breakdown, breakdown
from streamscope.tracing.analysis.steps import step
from streamscope.tutorials.lab import Lab, table
from streamscope.tutorials.script import run_lesson

PROMPT = "stream queue kernel event " * 64


def at_once(totals: Breakdown) -> str:
    """How many streams were working, while any was."""
    return f"{sum(totals.streams.values()) / totals.busy:.2f}"


def main() -> None:
    lab = Lab(__doc__, threads=1)  # on cpu, each stream gets one worker: a small GPU of its own
    results = {stages: lab.generate(PROMPT, n_tokens=10, ubatch=64, stages=stages) for stages in (1, 2)}
    prompts = {stages: breakdown(step(result.recording, 0)) for stages, result in results.items()}

    print(f"1. A prompt of {prompts[1].n_tokens} tokens, in micro-batches of 64\n")
    table(
        ("stages", "streams at once", "time"),
        *((str(n), at_once(b), duration(b.duration)) for n, b in prompts.items()),
    )
    print("2. Each token after it\n")
    table(
        ("stages", "streams at once", "time"),
        *((str(n), at_once(r.totals), r.token_time) for n, r in results.items()),
    )
    print("3. The copy on a stream of its own\n")
    copies = {str(is_on): lab.generate("Hi", n_tokens=10, copy_stream=is_on) for is_on in (False, True)}
    table(
        ("copy stream", "streams at once", "time"),
        *((n, at_once(r.totals), r.token_time) for n, r in copies.items()),
    )


if __name__ == "__main__":
    run_lesson(main)
