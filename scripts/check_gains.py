"""Checks the gains by experiment: after each run comes one with no wait, or with a real graph."""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from from_outside import COMMAND

_ROUNDS = 5
# The host's work is a sleep, so that it takes no core from the device.
_SCRIPT = """
import sys, time, torch
torch.set_num_threads(1)
size, host_s, n_waits = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
x = torch.randn(size, size, device="cuda")
for _ in range(24):
    with torch.profiler.record_function("step"):
        for part in range(2):
            time.sleep(host_s / 2)
            total = (x @ x).sum()
            if part < n_waits:
                total.item()
"""
_LLAMA = "generate --max-tokens 40 --ignore-eos --threads 1 Hello"
# What to run, what changes from the first run to the second, and which gain predicts that.
_CASES = [
    ("run script.py 768 0.002", "2", "0", "gain_without_waits_ns"),
    ("run script.py 768 0.02", "2", "0", "gain_without_waits_ns"),
    ("run script.py 768 0.02", "1", "0", "gain_without_waits_ns"),
    ("run script.py 512 0.04", "2", "0", "gain_without_waits_ns"),
    (_LLAMA, "", "--sync never", "gain_without_waits_ns"),
    (_LLAMA, "--sync every-op", "--sync never", "gain_without_waits_ns"),
    (f"{_LLAMA} --host-work 10", "--copy blocking", "--sync never", "gain_without_waits_ns"),
    (f"{_LLAMA} --launch-cost 100", "--launch eager", "--launch graph", "gain_as_graph_ns"),
]


def _steady(words: str, folder: str) -> dict[str, float | None]:
    command, *rest = words.split()
    for each in ([command, "--trace", "run.jsonl", *rest], ["report", "--json", "run.jsonl"]):
        done = subprocess.run(
            [*COMMAND, *each], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )
    return dict(json.loads(done.stdout)["steady"])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(_SCRIPT)
        for words, first, second, gain in _CASES:
            shares = []
            for _ in range(_ROUNDS):
                before, after = (_steady(f"{words} {each}", folder) for each in (first, second))
                step, predicted = before["duration_ns"], before[gain]
                if step and predicted is not None:
                    shares.append((predicted / step, 1 - (after["duration_ns"] or 0) / step))
            print(f"{words} {first} → {second}: gains in {len(shares)} of {_ROUNDS} runs")
            if shares:
                predicted, measured = map(median, zip(*shares, strict=True))
                print(f"  predicted {predicted:.0%} of a step, and measured {measured:.0%}", flush=True)


if __name__ == "__main__":
    main()
