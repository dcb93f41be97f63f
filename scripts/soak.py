"""A long live run, and many that are quit early: does memory grow, and is anything left behind or broken?"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import sleep

from from_outside import COMMAND, screen

from streamscope.common.defaults import DEFAULT_PROMPT

OPTIONS = [DEFAULT_PROMPT, "--device", "cpu", "--ignore-eos"]
PATIENCE_S = 300

# What to wait for, and then for how many seconds more. The first two kinds come while their caches are empty.
MOMENTS = [
    *((b"Downloading model.safetensors", delay) for delay in (0, 0.1, 0.3, 0.5, 0.8)),
    *((b"Compiling", delay) for delay in (0, 0.2, 0.4, 0.6, 0.8, 1)),
    *((b"streamscope", delay) for delay in (0, 0.5, 1.5)),
    (b"bandwidth", 0),
    (b"Loading the weights", 0),
    *((b"Timeline", delay) for delay in (0, 0.3, 1, 2)),
]


def processes_with(mark: str) -> list[int]:
    """Whoever their parent is by now, they have inherited this variable."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if f"SOAK={mark}\0".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return sorted(found)


def megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def long_run(mark: str) -> None:
    with screen("watch", *OPTIONS, "--max-tokens", "500", SOAK=mark) as terminal:
        terminal.read(PATIENCE_S, b"streamscope")
        terminal.press("r")
        for n_answers in range(1, 11):
            assert terminal.read(PATIENCE_S, b"Done.") < PATIENCE_S
            (engine,) = set(processes_with(mark)) - {terminal.process.pid}
            sizes = f"screen {megabytes(terminal.process.pid):.0f} MB, engine {megabytes(engine):.0f} MB"
            print(f"after {500 * n_answers:,} tokens: {sizes}", flush=True)
            terminal.press("g")
            terminal.read(1)


def tokens(**variables: str) -> list[int]:
    command = [*COMMAND, "generate", *OPTIONS, "--max-tokens", "12", "--json"]
    return list(json.loads(subprocess.check_output(command, env=os.environ | variables))["tokens"])


def early_quits(folder: Path) -> bool:
    variables = {
        "SOAK": str(folder),
        "HF_HUB_CACHE": f"{folder}/hub",
        "STREAMSCOPE_CACHE": f"{folder}/kernels",
    }
    is_clean = True
    for i, (text, delay) in enumerate(MOMENTS):
        with screen("watch", *OPTIONS, **variables) as terminal:
            assert terminal.read(PATIENCE_S, text) < PATIENCE_S, text
            terminal.read(delay)
            terminal.press("q\x03"[i % 2])
            while terminal.process.poll() is None:
                terminal.read(0.05)
        sleep(0.5)
        code, left = terminal.process.returncode, processes_with(str(folder))
        print(
            f"quit {delay} s after {text.decode()!r}: exit code {code}, {len(left)} processes left",
            flush=True,
        )
        is_clean &= not code and not left
    is_alike = tokens(**variables) == tokens()
    print(f"those caches then give {'the same' if is_alike else 'OTHER'} tokens")
    litter = [*folder.rglob("*.incomplete"), *folder.rglob("building-*")]
    print(f"{len(litter)} unfinished files, of {sum(path.stat().st_size for path in litter) / 1e6:.0f} MB")
    return is_clean and is_alike and not litter


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        is_clean = early_quits(Path(name))
        long_run(name)
    sys.exit(not is_clean)
