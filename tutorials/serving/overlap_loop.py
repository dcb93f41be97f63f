"""The overlap loop. The page of the same name explains what this prints."""

from itertools import pairwise
from statistics import median

from streamscope.analysis.prediction import predicted
from streamscope.analysis.steps import all_steps
from streamscope.tracing.recording import Recording
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson


def gap_and_step(recording: Recording) -> tuple[float, float]:
    """How long the device stands idle between two steps of single tokens, and how long such a step takes."""
    steps = [step for step in all_steps(recording) if step.batch]
    pairs = [
        (before, work)
        for earlier, step in pairwise(steps)
        if not step.n_prompt_tokens and (before := earlier.work_on_device) and (work := step.work_on_device)
    ]
    return median(work[0] - before[1] for before, work in pairs), median(
        work[1] - before[1] for before, work in pairs
    )


def main() -> None:
    lab = Lab(__doc__)
    results = {name: lab.serve("burst", overlap=name == "overlapping") for name in ("plain", "overlapping")}
    print("1. Measured here\n")
    heading = ("loop", "device idle", "whole step")
    table(heading, *((name, *gap_and_step(each.recording)) for name, each in results.items()))
    print("2. Predicted for an H100\n")
    table(
        heading, *((name, *gap_and_step(predicted(each.recording, "h100"))) for name, each in results.items())
    )
    conclude(claims(*results.values()))


def claims(plain: Result, overlapping: Result) -> Claims:
    before, after = (gap_and_step(each.recording)[0] for each in (plain, overlapping))
    return {"The overlapping loop removes most of the idle time.": after < before / 2}


if __name__ == "__main__":
    run_lesson(main)
