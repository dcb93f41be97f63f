"""Tries `run`, and each device the way a model uses it: a kernel, a graph and a copy, all on a stream.

What needs Triton is imported inside functions, so that the rest can be tried without it.
"""

import platform
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from streamscope.common.units import size
from streamscope.runtime.cuda.requirements import find_driver, torch_has_gpu
from streamscope.runtime.cuda.targets import caveat
from streamscope.tracing.failures import describe
from streamscope.tutorials.catalog import ROOT

if TYPE_CHECKING:
    from streamscope.runtime.device import Device

_N_ELEMENTS = 5000  # several programs on any device, the last of them masked


class Finding(NamedTuple):
    works: bool
    notes: list[str]


def software() -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    triton = f"Triton {import_module('triton').__version__}" if find_spec("triton") else "no Triton"
    return (
        f"Python {platform.python_version()}, torch {torch.__version__} ({build}), "
        f"{triton}, NumPy {np.__version__}; {find_driver() or 'no NVIDIA driver'}"
    )


def device_names() -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch_has_gpu() else ["cuda"]
    return [*gpus, "cpu", "interpreter"]


def examine_run() -> Finding:
    run = [sys.executable, "-P", "-m", "streamscope.cli", "run", "--device", "cpu"]
    result = subprocess.run([*run, ROOT / "examples" / "copies.py"], capture_output=True, errors="replace")
    if result.returncode:
        return Finding(False, (result.stderr or result.stdout).splitlines()[-3:])
    return Finding(
        True, ["torch.cuda scripts and the puzzles on streams. They need none of the devices below"]
    )


def examine(name: str) -> Finding:
    try:
        from streamscope.runtime.devices import open_device

        device = open_device(name)
        _add_twice(device)
        return Finding(True, _notes(device))
    except Exception as error:
        return Finding(False, describe(error).message.splitlines())


def _add_twice(device: "Device") -> None:
    from streamscope.kernels.add import add
    from streamscope.kernels.tiles import TILES
    from streamscope.runtime.launch import Label

    values = torch.arange(_N_ELEMENTS, dtype=torch.float32)
    x, delta = device.upload(values), device.upload(values)
    result, stream = device.host_buffer((_N_ELEMENTS,), torch.float32), device.stream()
    kernel = device.bind(add(Label("add"), x, delta, TILES[device.kind]))
    stream.enqueue(kernel)
    stream.replay(device.capture([kernel]))
    stream.copy("result", result, x)
    stream.close()
    if n_wrong := int((result.tensor != 3 * values).sum()):
        raise RuntimeError(
            f"a kernel ran, but {n_wrong} of its {_N_ELEMENTS} sums are wrong. "
            "Try the Triton that was released with your torch, or another C compiler."
        )


def _notes(device: "Device") -> list[str]:
    from streamscope.runtime.cuda.device import CudaDevice

    if device.kind == "interpreter":
        return ["float32 only, synchronous, and slow: for debugging a kernel"]
    free = f"{size(device.free_memory())} free"
    if not isinstance(device, CudaDevice):
        return [f"{device.hardware()}, {free}"]
    notes = [f"{device.hardware()}, sm_{device.capability}, {free}", device.timing_note]
    return [note for note in [*notes, caveat(device.capability)] if note]
