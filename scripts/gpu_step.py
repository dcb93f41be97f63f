"""Runs one step of gpu_check.py: gpu_step.py STEP DEVICE FOLDER_FOR_RECORDINGS MODEL..."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import gpu_measures
import gpu_probes
import gpu_profiler
from gpu_measures import Finding, Setting

from streamscope.runtime.cuda.requirements import check_requirements
from streamscope.runtime.errors import DeviceUnavailableError

Check = Callable[[Setting], Iterator[Finding]]


def requirements(setting: Setting) -> Iterator[Finding]:
    """Its exit code is the one that stops the whole check."""
    try:
        check_requirements(0)
    except (ValueError, DeviceUnavailableError) as reason:
        yield Finding(str(reason), False)
        sys.exit(os.EX_UNAVAILABLE)


def checks_of(step: str, setting: Setting) -> Sequence[Check]:
    steps: dict[str, Sequence[Check]] = {
        "requirements": [requirements],
        "machine": [gpu_measures.machine],
        "kernels": [gpu_measures.kernels],
        "probes": gpu_probes.PROBES,
        "switches": [partial(gpu_measures.switch, options=each) for each in gpu_measures.FLAGS],
        "profiler": [
            *(partial(gpu_profiler.kernel_times, launch=launch) for launch in ("eager", "graph")),
            gpu_profiler.traced_speed,
        ],
        "sampling": [partial(gpu_measures.sampling, name=name) for name in setting.models[:2]],
        "tracing": [gpu_measures.tracing],
        "speed": [partial(gpu_measures.speed, name=name) for name in setting.models],
    }
    return steps[step]


def run(checks: Iterable[Check], setting: Setting) -> bool:
    has_passed = True
    for check in checks:
        try:
            for text, holds in check(setting):
                print(f"{'' if holds is None else 'ok' if holds else 'FAILED':7}{text}")
                has_passed &= holds is None or bool(holds)
        except Exception:
            print(f"FAILED {traceback.format_exc()}")
            has_passed = False
    return has_passed


if __name__ == "__main__":
    step, device, folder, *models = sys.argv[1:]
    setting = Setting(device, Path(folder), models)
    sys.exit(0 if run(checks_of(step, setting), setting) else 1)
