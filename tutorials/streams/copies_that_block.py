"""When an asynchronous copy is not. The page of the same name explains what this prints."""

from streamscope.tracing.analysis.breakdown import by_kernel
from streamscope.tutorials.lab import Lab, table
from streamscope.tutorials.script import run_lesson


def main() -> None:
    lab = Lab(__doc__)
    rows = [("copy", "in decode", "in synchronize", "copying", "whole token", "queued at return")]
    for copy in ("async", "pageable", "blocking"):
        result = lab.generate(copy=copy)
        totals = result.totals
        copying = result.each(by_kernel(totals.times)["copy"])
        queued = f"{totals.depth_at_return / totals.n_steps:.0f}"
        in_decode, in_synchronize = result.time_in("decode"), result.time_in("synchronize")
        rows.append((copy, in_decode, in_synchronize, copying, result.token_time, queued))
    table(*rows)


if __name__ == "__main__":
    run_lesson(main)
