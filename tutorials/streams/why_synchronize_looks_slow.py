"""Why synchronize looks slow. The page of the same name explains what this prints."""

import cProfile
import pstats
from statistics import median
from time import perf_counter

from streamscope.llama import Context
from streamscope.tutorials.streams.lab import Lab, run_lesson, table

REPEATS = 21
TOKEN = 42  # any will do: a token's cost does not depend on which it is


def profile_generation(ctx: Context) -> None:
    token = TOKEN
    with cProfile.Profile() as profile:
        for _ in range(REPEATS):
            ctx.decode([token])
            logits = ctx.get_logits_ith(-1)
            token = int(logits.numpy().argmax())
    pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(
        r"context.*\((decode|get_|synchr)"
    )


def synchronize_twice(ctx: Context) -> tuple[float, float, float]:
    start = perf_counter()
    ctx.decode([TOKEN])
    returned = perf_counter()
    ctx.synchronize()
    waited = perf_counter()
    ctx.synchronize()
    return returned - start, waited - returned, perf_counter() - waited


def main() -> None:
    lab = Lab(__doc__)
    ctx = Context(lab.model)
    print("1. What a profiler says\n")
    profile_generation(ctx)

    print("2. Synchronize twice\n")
    times = map(median, zip(*(synchronize_twice(ctx) for _ in range(REPEATS)), strict=True))
    names = ["decode", "first synchronize", "second synchronize"]
    table(*((name, f"{1000 * time:.3f} ms") for name, time in zip(names, times, strict=True)))

    print("3. A back end with no asynchronous copy\n")
    results = {copy: lab.generate(copy=copy) for copy in ("async", "blocking")}
    table(
        ("copy", "in decode", "in synchronize", "whole token"),
        *((copy, r.time_in("decode"), r.time_in("synchronize"), r.token_time) for copy, r in results.items()),
    )


if __name__ == "__main__":
    run_lesson(main)
