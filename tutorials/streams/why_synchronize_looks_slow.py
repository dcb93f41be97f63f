"""Why synchronize looks slow. The page of the same name explains what this prints."""

import cProfile
import pstats
from statistics import median
from time import perf_counter

from streamscope.llama import Context
from streamscope.tutorials.conclusions import Claims, about_equal, conclude
from streamscope.tutorials.lab import Lab, Result, table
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
    times = {call: median(trial[call] for trial in trials) for call in trials[0]}
    table(*((call, f"{1000 * seconds:.3f} ms") for call, seconds in times.items()))

    print("3. A back end with no asynchronous copy\n")
    results = {copy: lab.generate(copy=copy) for copy in ("async", "blocking")}
    table(
        ("copy", "in decode", "in synchronize", "whole token"),
        *((copy, r.time_in("decode"), r.time_in("synchronize"), r.token_time) for copy, r in results.items()),
    )
    is_cheap = times["second synchronize"] < times["first synchronize"] / 10
    conclude({"A second synchronize costs almost nothing.": is_cheap} | claims(*results.values()))


def claims(usual: Result, blocking: Result) -> Claims:
    return {
        "Most of a token is spent in synchronize.": usual.time_in("synchronize") > usual.token_time / 2,
        "With a blocking copy, it is spent in decode.": blocking.time_in("decode") > blocking.token_time / 2,
        "A token takes about as long in both.": about_equal(usual.token_time, blocking.token_time),
    }


if __name__ == "__main__":
    run_lesson(main)
