"""Sends a script's Triton launches, and its `Context`, to the emulator, if it ever imports them."""

from functools import cache, partial
from importlib import import_module
from typing import Any

from streamscope.emulator.gpu import gpu
from streamscope.emulator.import_hooks import when_imported
from streamscope.tracing.own_time import timed


def install() -> None:
    when_imported("triton.runtime", _redirect)
    when_imported(
        "streamscope.runtime.devices", lambda devices: vars(devices).update(stand_in_tracer=gpu.recorder)
    )


def _redirect(runtime: Any) -> None:
    from streamscope.emulator.triton_driver import Driver

    # Many libraries import Triton and launch nothing, so our compiler is imported only at a launch.
    launches = cache(partial(import_module, "streamscope.emulator.triton_launches"))
    runtime.JITFunction.run = timed(lambda *args, **keywords: launches().run(*args, **keywords), is_own=False)
    runtime.driver.set_active(Driver())
