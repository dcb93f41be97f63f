"""Sampling on the device, and running ahead. The page of the same name explains what this prints."""

from streamscope.tracing.steps import step
from streamscope.tracing.units import size
from streamscope.tutorials.streams.lab import Lab, run_lesson, table


def main() -> None:
    lab = Lab(__doc__)
    results = {sample: lab.generate(sample=sample) for sample in ("host", "ahead", "device")}
    rows = [("sample", "copied", "most queued", "device idle", "whole token")]
    for sample in ("host", "device", "ahead"):
        result = results[sample]
        copy = step(result.recording, 1).copy
        assert copy
        rows.append(
            (sample, size(copy.bytes), str(result.totals.max_depth), result.idle_time, result.token_time)
        )
    table(*rows)
    print(
        "   The three texts are "
        f"{'the same' if len({r.text for r in results.values()}) == 1 else 'different'}."
    )


if __name__ == "__main__":
    run_lesson(main)
