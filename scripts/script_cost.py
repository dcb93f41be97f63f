"""What `streamscope run` costs: a queued operation, a large product, and a run ten times as long."""

import os
import subprocess
import tempfile
from pathlib import Path
from time import perf_counter

from from_outside import COMMAND

_LAUNCHES = """
from statistics import median
from time import perf_counter
import torch, triton, triton.language as tl

@triton.jit
def add_one(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)

x, w = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
host = torch.ones(64, 64, pin_memory=True)
cases = {
    "x + w": lambda: x + w,
    "x @ w": lambda: x @ w,
    "x.add_(1)": lambda: x.add_(1),
    "a pinned copy": lambda: host.copy_(x, non_blocking=True),
    "a Triton launch": lambda: add_one[(1,)](x, BLOCK=64),
}
times = {name: [] for name in cases}
for _ in range(21):
    for name, case in cases.items():
        begin = perf_counter()
        for _ in range(500):
            case()
        times[name].append((perf_counter() - begin) / 500)
        torch.cuda.synchronize()
for name, each in times.items():
    print(f"> {name} costs the host {1e6 * median(each[1:]):.0f} µs")

on_host = torch.randn(2048, 2048)
on_device, ratios = on_host.cuda(), []
for _ in range(21):
    begin = perf_counter()
    on_host @ on_host
    middle = perf_counter()
    on_device @ on_device
    torch.cuda.synchronize()
    ratios.append((perf_counter() - middle) / (middle - begin))
print(f"> a product of 2,048 by 2,048 takes {median(ratios):.2f} × the time of plain torch")
"""
_LONG_RUN = """
import sys
from time import perf_counter
import torch

x, streams = torch.ones(256, device="cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
torch.cuda.synchronize()
begin = perf_counter()
for i in range(int(sys.argv[1])):
    with torch.cuda.stream(streams[i % 2]):
        y = x + i
torch.cuda.synchronize()
print(f"> {perf_counter() - begin:.1f} s in the loop")
"""


def run(folder: Path, source: str, *arguments: str) -> tuple[list[str], float, float]:
    """The lines that it marks, the seconds of the whole command, and the MB of its largest process."""
    (script := folder / "script.py").write_text(source)
    begin = perf_counter()
    process = subprocess.Popen([*COMMAND, "run", str(script), *arguments], stdout=subprocess.PIPE, text=True)
    lines = [line[2:].rstrip() for line in process.stdout or [] if line.startswith("> ")]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the script failed")
    return lines, perf_counter() - begin, usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(*run(Path(name), _LAUNCHES)[0], sep="\n")
        for n_operations in (3_000, 30_000, 300_000):
            (loop,), seconds, megabytes = run(Path(name), _LONG_RUN, str(n_operations))
            print(f"{n_operations:,} operations: {loop}, {seconds:.1f} s in all, at most {megabytes:.0f} MB")
