"""Sampling on the device, and running ahead. The page of the same name explains what this prints."""

from streamscope.common.units import size
from streamscope.tracing.analysis.steps import step
from streamscope.tutorials.lab import Lab, table
from streamscope.tutorials.script import run_lesson


def main() -> None:
    lab = Lab(__doc__)
    # In this order, since the first two runs are the ones that the visualizer compares.
    results = {sample: lab.generate(sample=sample) for sample in ("host", "ahead", "device")}
    rows = [("sample", "copied", "most queued", "device idle", "whole token")]
    for sample in ("host", "device", "ahead"):
        result = results[sample]
        copy = step(result.recording, 1).copy
        assert copy
        most_queued = str(result.totals.max_depth)
        rows.append((sample, size(copy.bytes), most_queued, result.idle_time, result.token_time))
    table(*rows)
    texts = {result.text for result in results.values()}
    print(f"   The three texts are {'the same' if len(texts) == 1 else 'different'}.")


if __name__ == "__main__":
    run_lesson(main)
