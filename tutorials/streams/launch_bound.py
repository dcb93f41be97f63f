"""Launch-bound decoding, graphs, and the full queue. The page of the same name explains what this prints."""

from streamscope.common.units import duration
from streamscope.tracing.analysis.steps import step
from streamscope.tutorials.lab import Lab, table
from streamscope.tutorials.script import run_lesson

LAUNCH_COST_US = 150


def main() -> None:
    lab = Lab(__doc__)
    print(f"1. Each launch costs the host {LAUNCH_COST_US} µs more\n")
    rows = [("launch", "launches", "in decode", "in synchronize", "device idle", "whole token")]
    for launch in ("eager", "graph"):
        result = lab.generate(launch=launch, launch_cost=LAUNCH_COST_US)
        times = result.time_in("decode"), result.time_in("synchronize"), result.idle_time, result.token_time
        rows.append((launch, str(result.totals.n_launches // result.totals.n_steps), *times))
    table(*rows)

    print("2. Cheap launches, and a host that never waits\n")
    recording = lab.generate("Hi", n_tokens=8, launch="eager", sync="never").recording
    calls = [("call", "decode took", "queued at its return")]
    for number in range(7):
        decode = step(recording, number).spans[0]
        queued = recording.depth_at(decode.end)
        calls.append((str(number + 1), duration(decode.end - decode.begin), str(queued)))
    table(*calls)


if __name__ == "__main__":
    run_lesson(main)
