"""Sends a script's Triton launches, and its `Context`, to the emulator, if it ever imports them."""

from importlib import import_module
from typing import Any

from streamscope.emulator.gpu import gpu
from streamscope.emulator.import_hooks import when_imported


def install() -> None:
    when_imported("triton.runtime", _redirect)
    when_imported(
        "streamscope.runtime.devices", lambda devices: vars(devices).update(stand_in_tracer=gpu.recorder)
    )


def _redirect(runtime: Any) -> None:
    from streamscope.emulator.triton_driver import Driver

    def run(*args: Any, **keywords: Any) -> Any:
        """Many libraries import Triton and launch nothing, so our compiler is imported only now."""
        return import_module("streamscope.emulator.triton_launches").run(*args, **keywords)

    runtime.JITFunction.run = run
    runtime.driver.set_active(Driver())
