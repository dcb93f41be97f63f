"""Launch-bound decoding, graphs, and the full queue. The page of the same name explains what this prints."""

from streamscope.analysis.steps import step
from streamscope.tutorials.conclusions import Claims, about_equal, clearly_less, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson

LAUNCH_COST_US = 150


def main() -> None:
    lab = Lab(__doc__)
    print(f"1. Each launch costs the host {LAUNCH_COST_US} µs more\n")
    rows: list[tuple[str | float, ...]] = []
    results = []
    for launch in ("eager", "graph"):
        result = lab.generate(launch=launch, launch_cost=LAUNCH_COST_US)
        times = result.time_in("decode"), result.time_in("synchronize"), result.idle_time, result.token_time
        rows.append((launch, str(result.typical.n_launches), *times))
        results.append(result)
    table(("launch", "launches", "in decode", "in synchronize", "device idle", "whole token"), *rows)

    print("2. Cheap launches, and a host that never waits\n")
    recording = lab.generate("Hi", n_tokens=8, launch="eager", sync="never").recording
    decodes = [step(recording, number).spans[0] for number in range(7)]
    queued = [recording.depth_at(decode.end) for decode in decodes]
    table(
        ("call", "decode took", "queued at its return"),
        *((str(i + 1), each.end - each.begin, str(queued[i])) for i, each in enumerate(decodes)),
    )
    is_level = queued[-1] > queued[0] and about_equal(queued[-1], queued[-2])
    conclude(claims(*results) | {"With no wait the queue grows, and then stops growing.": is_level})


def claims(eager: Result, graph: Result) -> Claims:
    return {
        "The graph needs far fewer launches.": graph.typical.n_launches < eager.typical.n_launches / 5,
        "With it, the device is idle less.": clearly_less(graph.idle_time, eager.idle_time),
        "With it, a token is faster.": clearly_less(graph.token_time, eager.token_time),
        "And yet the wait is longer.": clearly_less(
            eager.time_in("synchronize"), graph.time_in("synchronize")
        ),
    }


if __name__ == "__main__":
    run_lesson(main)
