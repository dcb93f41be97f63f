"""Reading too early. The page of the same name explains what this prints."""

from streamscope.tracing.analysis.report import report
from streamscope.tutorials.lab import Lab, table
from streamscope.tutorials.script import run_lesson


def main() -> None:
    lab = Lab(__doc__)
    waiting = lab.generate(sync="on-read")
    hasty = lab.generate(sync="never")

    print(f"1. The texts\n\n   on-read  {waiting.text!r}\n   never    {hasty.text!r}\n")
    print("2. What each read got, without the wait\n")
    rows = [("for token", "the buffer was", "with the logits of")]
    for token in report(hasty.recording)["tokens"][:8]:
        rows.append((str(token["number"]), token["read"], str(token["read_from_token"] or "-")))
    table(*rows)

    print("3. What it gained\n")
    rows = [("sync", "tokens/s", "device busy")]
    for sync, result in [("on-read", waiting), ("never", hasty)]:
        speed = report(result.recording)["decode"]["tok_s"]
        busy = result.totals.share(result.totals.busy)
        rows.append((sync, f"{speed:.1f}", f"{busy:.0%}"))
    table(*rows)


if __name__ == "__main__":
    run_lesson(main)
