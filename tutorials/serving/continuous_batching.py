"""Continuous batching. The page of the same name explains what this prints."""

from statistics import median
from time import perf_counter_ns

from streamscope.serving import Engine
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson

SIZES = (1, 2, 4, 16, 64)


def step_times(lab: Lab) -> dict[int, float]:
    """The sizes take turns, so that a busy moment falls on all of them."""
    times: dict[int, list[int]] = {n: [] for n in SIZES}
    with Engine(lab.model, max_requests=max(SIZES), overlap=False) as engine:
        for n in SIZES * 3:
            for _ in range(n):
                engine.add([1], max_tokens=4)
            while engine.has_work:
                begin = perf_counter_ns()
                engine.step()
                times[n].append(perf_counter_ns() - begin)
    return {n: median(each) for n, each in times.items()}


def main() -> None:
    lab = Lab(__doc__)
    print("1. A step that gives one token to each request\n")
    times = step_times(lab)
    table(("requests", "the step", "for each token"), *((str(n), t, t / n) for n, t in times.items()))

    print("2. Eight requests that come one after another\n")
    results = {name: lab.serve("trickle", batching=name) for name in ("static", "continuous")}
    rows: list[tuple[str | float, ...]] = [("batching", "requests in a step", "first token", "tokens/s")]
    for name, result in results.items():
        served = result.served
        rows.append((name, f"{served.mean_batch:.1f}", served.first_token_ns or 0, f"{served.tok_s:.0f}"))
    table(*rows)
    sixteen = {"Sixteen tokens cost far less than eight times two.": times[16] < 4 * times[2]}
    conclude(sixteen | claims(*results.values()))


def claims(static: Result, continuous: Result) -> Claims:
    a, b = static.served, continuous.served
    return {
        "Continuous batching keeps the batch fuller.": b.mean_batch > 1.2 * a.mean_batch,
        "Its requests get their first token sooner.": (b.first_token_ns or 0) < (a.first_token_ns or 0) / 2,
    }


if __name__ == "__main__":
    run_lesson(main)
