"""Reading too early. The page of the same name explains what this prints."""

from streamscope.analysis.report import report
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson


def main() -> None:
    lab = Lab(__doc__)
    waiting = lab.generate(sync="on-read")
    not_waiting = lab.generate(sync="never")

    print(f"1. The texts\n\n   on-read  {waiting.text!r}\n   never    {not_waiting.text!r}\n")
    print("2. What each read got, without the wait\n")
    rows = [("for token", "the buffer was", "with the logits of")]
    for token in report(not_waiting.recording)["tokens"][:8]:
        rows.append((str(token["number"]), token["read"], str(token["read_from_token"] or "-")))
    table(*rows)

    print("3. What it gained\n")
    rows = [("sync", "tokens/s", "device busy")]
    for sync, result in [("on-read", waiting), ("never", not_waiting)]:
        busy = result.typical.share(result.typical.busy)
        rows.append((sync, f"{speed(result):.1f}", f"{busy:.0%}"))
    table(*rows)
    conclude(claims(waiting, not_waiting))


def speed(result: Result) -> float:
    return float(report(result.recording)["decode"]["tok_s"])


def claims(waiting: Result, not_waiting: Result) -> Claims:
    safe, early = ({token["read"] for token in report(r.recording)["tokens"]} for r in (waiting, not_waiting))
    return {
        "With the wait, every read is fresh.": safe == {"fresh"},
        "Without it, reads get old logits or none.": early != {"fresh"},
        "Without it, the run is hardly faster.": speed(not_waiting) < 1.3 * speed(waiting),
    }


if __name__ == "__main__":
    run_lesson(main)
