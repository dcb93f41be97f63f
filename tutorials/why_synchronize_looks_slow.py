"""Why synchronize looks slow. The page of the same name explains what this prints."""

import argparse
import cProfile
import pstats
from statistics import median
from time import perf_counter, sleep

from streamscope.llama import Context, load

REPEATS = 21
TOKEN = 42  # any will do: a token's cost does not depend on which it is


def profile_generation(ctx: Context) -> None:
    ctx.reset()
    token = TOKEN
    with cProfile.Profile() as profile:
        for _ in range(REPEATS):
            ctx.decode([token])
            logits = ctx.get_logits_ith(-1)
            token = int(logits.numpy().argmax())
    pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(r"context.*(decode|get_|synchr)")


def time_one_token(ctx: Context, host_work: float) -> tuple[float, float, float, float]:
    """Seconds in `decode`, in a first `synchronize`, in a second one, and in all."""
    ctx.reset()
    start = perf_counter()
    ctx.decode([TOKEN])
    returned = perf_counter()
    if host_work:
        sleep(host_work)  # stands for any job of the host's, and takes no core from the cpu device
    worked = perf_counter()
    ctx.synchronize()
    waited = perf_counter()
    ctx.synchronize()
    end = perf_counter()
    return returned - start, waited - worked, end - waited, end - start


def medians_in_ms(runs: list[tuple[float, ...]]) -> list[float]:
    return [1000 * median(column) for column in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--launch", default="auto")
    options = parser.parse_args()
    try:
        ctx = Context(load(options.model, options.device), launch=options.launch)
    except (ValueError, RuntimeError) as error:
        parser.exit(2 if isinstance(error, ValueError) else 1, f"{error}\n")

    print("1. What a profiler says\n")
    profile_generation(ctx)

    print("2. Synchronize twice\n")
    decode, first, second, token = medians_in_ms([time_one_token(ctx, 0) for _ in range(REPEATS)])
    for name, ms in [("decode", decode), ("first synchronize", first), ("second synchronize", second)]:
        print(f"   {name:<19}{ms:9.3f} ms {ms / token:7.1%}")

    print("\n3. Do something else first\n")
    print(f"   {'host work':>12}{'synchronize':>14}{'whole token':>14}")
    amounts = [share * token for share in (0, 0.25, 0.5, 0.75, 1.25, 1.5)]
    # In turns, so that a busy moment on the machine falls on all the rows alike.
    rounds = [[time_one_token(ctx, ms / 1000) for ms in amounts] for _ in range(REPEATS)]
    for ms, runs in zip(amounts, zip(*rounds, strict=True), strict=True):
        _, wait, _, whole = medians_in_ms(list(runs))
        print(f"   {ms:9.2f} ms{wait:11.2f} ms{whole:11.2f} ms")


if __name__ == "__main__":
    main()
