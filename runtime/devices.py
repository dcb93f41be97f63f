"""Opens a device by name."""

import logging
import re

from streamscope.common.device_names import DEVICE_NAMES, DEVICE_NAMES_IN_WORDS
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.cuda.device import CudaDevice, SeveralGpus
from streamscope.runtime.cuda.requirements import torch_has_gpu, unusable_gpu
from streamscope.runtime.device import Device
from streamscope.runtime.interpreter.device import InterpreterDevice, triton_is_interpreting
from streamscope.tracing.tracer import Tracer

# While `emulator/` stands in for a GPU, every device that is opened is a `cpu` device that reports here.
stand_in_tracer: Tracer | None = None


def open_device(name: str = "auto", *, threads: int | None = None) -> Device:
    """`auto` is the GPU if there is one. `threads` is the number of workers on `cpu`."""
    if stand_in_tracer and name in ("auto", "cpu", "cuda", "cuda:0"):
        (device := CpuDevice(threads)).trace(stand_in_tracer)
        return device
    if name == "auto":
        name = "interpreter" if triton_is_interpreting() else _best_compiled_device()
    if name == "interpreter":
        return InterpreterDevice()
    if not re.fullmatch(DEVICE_NAMES, str(name)):
        raise ValueError(f"unknown device {name!r}: use {DEVICE_NAMES_IN_WORDS}")
    if triton_is_interpreting():
        raise ValueError(f"TRITON_INTERPRET is set, so nothing can be compiled for {name}: unset it")
    if str(name) == "cpu":
        return CpuDevice(threads)
    indices = [int(index) for index in re.findall(r"\d+", str(name))]
    return SeveralGpus(indices) if len(indices) > 1 else CudaDevice(*indices)


def _best_compiled_device() -> str:
    if problem := unusable_gpu():
        logging.getLogger(__name__).warning("streamscope: running on cpu: %s", problem)
    return "cuda" if torch_has_gpu() and not problem else "cpu"
