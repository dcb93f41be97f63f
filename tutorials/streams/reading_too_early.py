"""Reading too early. The page of the same name explains what this prints."""

from streamscope.tracing.report import report
from streamscope.tutorials.streams.lab import Lab, run_lesson, table


def main() -> None:
    lab = Lab(__doc__)
    waiting = lab.generate(sync="on-read")
    hasty = lab.generate(sync="never")

    print(f"1. The texts\n\n   on-read  {waiting.text!r}\n   never    {hasty.text!r}\n")
    print("2. What each read got, without the wait\n")
    table(
        ("for token", "the buffer was", "with the logits of"),
        *(
            (str(t["number"]), t["read"], str(t["read_from_token"] or "-"))
            for t in report(hasty.recording)["tokens"][:8]
        ),
    )
    print("3. What it gained\n")
    table(
        ("sync", "tokens/s", "device busy"),
        *(
            (name, f"{report(r.recording)['decode']['tok_s']:.1f}", f"{r.totals.share(r.totals.busy):.0%}")
            for name, r in [("on-read", waiting), ("never", hasty)]
        ),
    )


if __name__ == "__main__":
    run_lesson(main)
