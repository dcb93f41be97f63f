"""Sampling on the device, and running ahead. The page of the same name explains what this prints."""

from streamscope.analysis.steps import step
from streamscope.common.units import size
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson


def main() -> None:
    lab = Lab(__doc__)
    # In this order, since the first two runs are the ones that the visualizer compares.
    results = {sample: lab.generate(sample=sample) for sample in ("host", "ahead", "device")}
    rows: list[tuple[str | float, ...]] = [("sample", "copied", "most queued", "device idle", "whole token")]
    for sample in ("host", "device", "ahead"):
        result = results[sample]
        copy = step(result.recording, 1).copy
        assert copy
        most_queued = str(result.typical.max_depth)
        rows.append((sample, size(copy.bytes), most_queued, result.idle_time, result.token_time))
    table(*rows)
    texts = {result.text for result in results.values()}
    conclude(claims(results["host"], results["ahead"]) | {"The three texts are the same.": len(texts) == 1})


def claims(host: Result, ahead: Result) -> Claims:
    return {
        "Running ahead keeps more in the queue.": ahead.typical.max_depth > 1.3 * host.typical.max_depth,
        "It removes most of the idle time.": ahead.idle_time < host.idle_time / 2,
    }


if __name__ == "__main__":
    run_lesson(main)
