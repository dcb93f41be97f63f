"""Why synchronize looks slow. The page of the same name explains what this prints."""

import cProfile
import pstats
from statistics import median
from time import perf_counter

from streamscope.llama import Context
from streamscope.tutorials.lab import Lab, table
from streamscope.tutorials.script import run_lesson

REPEATS = 21
TOKEN = 42  # any will do: a token's cost does not depend on which it is


def profile_generation(ctx: Context) -> None:
    token = TOKEN
    with cProfile.Profile() as profile:
        for _ in range(REPEATS):
            ctx.decode([token])
            logits = ctx.get_logits_ith(-1)
            token = int(logits.numpy().argmax())
    stats = pstats.Stats(profile).strip_dirs().sort_stats("cumulative")
    stats.print_stats(r"context.*\((decode|get_|synchr)")


def synchronize_twice(ctx: Context) -> dict[str, float]:
    start = perf_counter()
    ctx.decode([TOKEN])
    returned = perf_counter()
    ctx.synchronize()
    waited = perf_counter()
    ctx.synchronize()
    end = perf_counter()
    return {
        "decode": returned - start,
        "first synchronize": waited - returned,
        "second synchronize": end - waited,
    }


def main() -> None:
    lab = Lab(__doc__)
    ctx = Context(lab.model)
    print("1. What a profiler says\n")
    profile_generation(ctx)

    print("2. Synchronize twice\n")
    trials = [synchronize_twice(ctx) for _ in range(REPEATS)]
    table(*((call, f"{1000 * median(trial[call] for trial in trials):.3f} ms") for call in trials[0]))

    print("3. A back end with no asynchronous copy\n")
    rows = [("copy", "in decode", "in synchronize", "whole token")]
    for copy in ("async", "blocking"):
        result = lab.generate(copy=copy)
        rows.append((copy, result.time_in("decode"), result.time_in("synchronize"), result.token_time))
    table(*rows)


if __name__ == "__main__":
    run_lesson(main)
