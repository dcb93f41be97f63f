"""Everything that needs a GPU, in one run: offline, within eight minutes, and going on after a failure.

Only the lack of a usable GPU stops it. It prints each result as it comes, and leaves report.md and
recordings.tar.gz. `--device cpu` rehearses all but the hardware probes.
"""

import argparse
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.llama.loading.presets import PRESETS

ROOT = Path(__file__).parent.parent
TIME_LIMIT_S = 465
_TESTS_S = 210
_TIME_TO_SUM_UP_S = 5
_LINES_KEPT = 300
_VERDICTS = {0: "passed", os.EX_UNAVAILABLE: "no usable GPU"}  # by a step's exit code
_CUT_OFF = "cut off"
_MOST_TEST_PROCESSES = 8  # compiling takes most of their time, but each needs memory on the GPU too
_CORES_FOR_EACH = 2


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    limit_s: float = TIME_LIMIT_S
    may_be_cut_off: bool = False  # it gets the time that is left, and that is no failure


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str

    @property
    def is_failure(self) -> bool:
        return self.verdict not in ("passed", _CUT_OFF)


class Running:
    """A step has a process of its own: a fault on a GPU spoils every later call in the same one."""

    def __init__(self, step: Step, deadline: float) -> None:
        self._step, self._began = step, time.monotonic()
        self._deadline = min(deadline, self._began + step.limit_s)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        self._process = subprocess.Popen(
            step.command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        self._interrupted, self._n_printed = False, 0

    def poll(self) -> bool:
        """Whether it is over. One that is late is interrupted first, so that pytest can say what it found."""
        self._print_news()
        overdue = time.monotonic() - self._deadline
        if self._process.poll() is None and overdue > 0 and not self._interrupted:
            self._interrupted = True
            self._process.send_signal(signal.SIGINT)
        return self._process.returncode is not None or overdue > _TIME_TO_SUM_UP_S

    def _print_news(self, *, is_over: bool = False) -> None:
        """Whole lines, since several steps may be printing."""
        news = os.pread(self._log.fileno(), 1 << 20, self._n_printed)
        lines = news if is_over else news[: news.rfind(b"\n") + 1]
        self._n_printed += len(lines)
        for line in lines.decode(errors="replace").splitlines():
            print(f"{self._step.name} | {line}", flush=True)

    def finish(self) -> Result:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it has started
        exit_code = self._process.wait()
        self._print_news(is_over=True)
        with self._log as log:
            log.seek(0)
            output = log.read().decode(errors="replace")
        verdict = _VERDICTS.get(exit_code, "FAILED")
        if self._interrupted:
            verdict = _CUT_OFF if self._step.may_be_cut_off else "out of time"
        return Result(self._step.name, verdict, time.monotonic() - self._began, output)


def run_together(steps: Sequence[Step], deadline: float) -> list[Result]:
    if time.monotonic() >= deadline:
        return [
            Result(step.name, _CUT_OFF if step.may_be_cut_off else "not run", 0, "No time was left.")
            for step in steps
        ]
    running = [Running(step, deadline) for step in steps]
    try:
        while not all([each.poll() for each in running]):  # noqa: C419 (each must be polled)
            time.sleep(0.05)
    finally:
        results = [each.finish() for each in running]
    return results


def plan(device: str, models: Sequence[str], tests: Sequence[str], recordings: Path) -> list[list[Step]]:
    """Correctness comes before speed. What is timed has the GPU to itself; the tests share it."""

    def step(name: str, limit_s: float, only: str | None = None) -> Step:
        command = [sys.executable, str(ROOT / "scripts" / "gpu_step.py"), name, device, str(recordings)]
        command += [only] if only else models
        return Step(f"{name} {only}" if only else name, command, limit_s * (1 if device == "cuda" else 3))

    n = max(1, min(_MOST_TEST_PROCESSES, len(os.sched_getaffinity(0)) // _CORES_FOR_EACH))
    pytest = ["env", f"OMP_NUM_THREADS={_CORES_FOR_EACH}"]  # or each one's torch would take every core
    pytest += [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
    pytest += ["--continue-on-collection-errors"]  # a file that cannot be imported must not stop the rest
    pytest += ["-m", "gpu", "--require-gpu"] if device == "cuda" else ["--only-device", device]
    bench = [sys.executable, "-P", "-m", "streamscope.cli", "bench", "--random-weights", "--rounds", "2"]
    bench += ["--weights", "auto", "--device", device, "--model", models[len(models) // 2]]
    return [
        *([[step("requirements", 60)]] if device == "cuda" else []),
        [step("machine", 60), *(step("kernels", 90, model) for model in models)],  # fills Triton's cache
        [Step(f"tests {i} of {n}", [*pytest, "--shard", f"{i}/{n}"], _TESTS_S) for i in range(1, n + 1)],
        [step("switches", 70)],
        [step("profiler", 40)],
        *([[step("probes", 30)]] if device == "cuda" else []),
        [step("tracing", 30)],
        [step("sampling", 20)],
        [step("speed", 70)],
        [Step("bench", bench, may_be_cut_off=True)],
    ]


def run_all(
    groups: Sequence[Sequence[Step]], title: str, out: Path, recordings: Path, limit_s: float
) -> bool:
    """The report is written again after each step, so even a run that is killed leaves one."""
    deadline, results = time.monotonic() + limit_s, []
    for group in groups:
        for result in run_together(group, deadline):
            print(f"{result.name}: {result.verdict} in {result.seconds:.0f} s", flush=True)
            results.append(result)
        (out / "report.md").write_text(_report(title, results), encoding="utf-8")
        with tarfile.open(out / "recordings.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(recordings, "recordings")
        if results[-1].verdict == _VERDICTS[os.EX_UNAVAILABLE]:  # every other step would only say the same
            break
    return not any(result.is_failure for result in results)


def _report(title: str, results: Sequence[Result]) -> str:
    lines = [f"# {title}", "", "| step | result | seconds |", "|---|---|---|"]
    lines += [f"| {each.name} | {each.verdict} | {each.seconds:.0f} |" for each in results]
    for each in results:
        output = each.output.splitlines()
        if len(output) > 2 * _LINES_KEPT:
            output[_LINES_KEPT:-_LINES_KEPT] = [f"... {len(output) - 2 * _LINES_KEPT} lines ..."]
        lines += ["", f"## {each.name}", "", "```", *output, "```"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--out", type=Path, default=ROOT / "build" / "gpu-check", metavar="FOLDER")
    add(
        "--model",
        action="append",
        default=[],
        metavar="NAME",
        help="a built-in shape or a folder; repeatable",
    )
    add("--tests", nargs="+", default=[], metavar="FILE", help="only these test files")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    device, out = arguments.device, arguments.out
    models = arguments.model or (list(PRESETS) if device == "cuda" else [DEFAULT_MODEL])
    title = "GPU check" if device == "cuda" else "Rehearsal on cpu: nothing here ran on a GPU"
    with tempfile.TemporaryDirectory() as folder:
        groups = plan(device, models, arguments.tests, Path(folder))
        has_passed = run_all(groups, title, out, Path(folder), TIME_LIMIT_S)
    print(
        f"{'Passed' if has_passed else 'FAILED'}. See {out / 'report.md'}, and recordings.tar.gz beside it."
    )
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
