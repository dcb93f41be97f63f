"""Sends a script's Triton launches, and its `Context`, to the emulator."""

import triton

from streamscope.emulator import triton_driver
from streamscope.emulator.gpu import gpu
from streamscope.runtime import devices


def install() -> None:
    devices.stand_in_tracer = gpu.recorder
    triton.JITFunction.run = triton_driver.run
    triton.runtime.driver.set_active(triton_driver.Driver())
