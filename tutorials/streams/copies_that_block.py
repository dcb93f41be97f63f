"""When an asynchronous copy is not. The page of the same name explains what this prints."""

from streamscope.analysis.breakdown import by_kernel
from streamscope.tutorials.conclusions import Claims, about_equal, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson


def main() -> None:
    lab = Lab(__doc__)
    rows: list[tuple[str | float, ...]] = []
    results = []
    for copy in ("async", "pageable", "blocking"):
        result = lab.generate(copy=copy)
        copying, queued = by_kernel(result.typical.times)["copy"], str(result.typical.depth_at_return)
        in_decode, in_synchronize = result.time_in("decode"), result.time_in("synchronize")
        rows.append((copy, in_decode, in_synchronize, copying, result.token_time, queued))
        results.append(result)
    table(("copy", "in decode", "in synchronize", "copying", "whole token", "queued at return"), *rows)
    conclude(claims(results[0], results[1]))


def claims(pinned: Result, pageable: Result) -> Claims:
    return {
        "With pinned memory, decode returns while work is queued.": pinned.typical.depth_at_return > 0,
        "With pageable memory, it returns when the queue is empty.": not pageable.typical.depth_at_return,
        "A token takes about as long in both.": about_equal(pinned.token_time, pageable.token_time),
    }


if __name__ == "__main__":
    run_lesson(main)
