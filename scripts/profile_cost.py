"""What a large profile costs: the time until it is on the screen, its memory, and a frame.

With no argument, it generates one of 26 MB and one ten times as large. Or name profiles of your own.
"""

import asyncio
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from from_outside import screen
from screen_cost import frames

_ROUNDS = 3
_LAUNCHES_IN_A_STEP = 1500
_SIGNATURE = "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>, {}>(int, char*)"


def training_step(number: int, correlations: Iterator[int]) -> Iterator[dict[str, Any]]:
    """With the sizes of a real one: for each kernel, three operators and four calls that do no work."""

    def event(category: str, name: str, begin: float, length: float, **args: object) -> dict[str, Any]:
        thread = 0 if "stream" in args else 1 + (begin - start > 20_000)
        times = {"ts": round(6.5e12 + begin, 3), "dur": length}
        return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, **times, "args": args}

    def flow(phase: str, correlation: int, time: float) -> dict[str, Any]:
        where = {"pid": 1, "tid": 1, "ts": round(6.5e12 + time, 3)}
        return {"ph": phase, "id": correlation, **where, "cat": "ac2g", "name": "ac2g", "bp": "e"}

    start = number * 200_000
    yield event("user_annotation", f"ProfilerStep#{number}", start, 199_990)
    for i in range(_LAUNCHES_IN_A_STEP):
        now = start + 30 * i
        for depth in range(3):
            shapes = {"Input Dims": [[1024, 256], [256], []], "Input type": ["float", "float", "Scalar"]}
            yield event("cpu_op", f"aten::operator_{(i + depth) % 40}", now + depth, 28 - 2 * depth, **shapes)
        for offset, name in enumerate([*["cudaEventQuery"] * 4, "cudaLaunchKernel"]):
            correlation = next(correlations)
            yield event("cuda_runtime", name, now + 4 + 4 * offset, 3.125, correlation=correlation, cbid=211)
            yield flow("f", correlation, now)
        name = _SIGNATURE.format(i % 100, "at::detail::Array<char*, 3>, " * 8)
        stream = 7 + i % 6 if i % 10 == 0 else 7
        details = {"device": 0, "stream": stream, "grid": [64, 1, 1], "block": [128, 1, 1]}
        yield event("kernel", name, start + 100 * i + 40, 90.5, correlation=correlation, **details)
    copy = {"correlation": next(correlations), "bytes": 704}
    yield event("cuda_runtime", "cudaMemcpyAsync", start + 46_000, 104_100, **copy)
    yield event(
        "gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", start + 150_050, 2, device=0, stream=7, **copy
    )


def generate(path: Path, n_steps: int) -> Path:
    correlations = count(1)
    events = (event for number in range(n_steps) for event in training_step(number, correlations))
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n' + json.dumps(next(events), indent=3))
        file.writelines(f",\n{json.dumps(event, indent=3)}" for event in events)
        file.write("]}")
    return path


def opening(path: Path) -> tuple[float, float]:
    """Seconds until the timeline shows, and the most memory in MB."""
    with screen("replay", str(path)) as terminal:
        return terminal.read(300, b"Timeline"), terminal.peak_megabytes()


def measure(paths: list[Path]) -> None:
    rounds = [[opening(path) for path in paths] for _ in range(_ROUNDS)]
    for i, path in enumerate(paths):
        seconds, memory = median(each[i][0] for each in rounds), max(each[i][1] for each in rounds)
        ratio = median(each[i][0] / each[0][0] for each in rounds)
        print(
            f"{path.name}, {path.stat().st_size / 1e6:,.0f} MB: on the screen after {seconds:.1f} s "
            f"({ratio:.1f} × the first), in {memory:,.0f} MB"
        )
        asyncio.run(frames(path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        given = [Path(name) for name in sys.argv[1:]]
        measure(given or [generate(Path(folder, f"{n}-steps.json"), n) for n in (5, 50)])
