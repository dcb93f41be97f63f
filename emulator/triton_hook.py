"""Sends a script's Triton launches, and its `Context`, to the emulator, if it ever imports them."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from streamscope.emulator.gpu import gpu


def install() -> None:
    _after_import("triton.runtime", _redirect)
    _after_import(
        "streamscope.runtime.devices", lambda devices: vars(devices).update(stand_in_tracer=gpu.recorder)
    )


def _redirect(runtime: Any) -> None:
    from streamscope.emulator.triton_driver import Driver

    def run(*args: Any, **keywords: Any) -> Any:
        """Many libraries import Triton and launch nothing, so our compiler is imported only now."""
        return import_module("streamscope.emulator.triton_launches").run(*args, **keywords)

    runtime.JITFunction.run = run
    runtime.driver.set_active(Driver())


def _after_import(wanted: str, change: Callable[[Any], None]) -> None:
    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(name, path) if name == wanted else None
            if spec and spec.loader:
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (execute(module), change(module))
            return spec  # type: ignore[no-any-return]

    if wanted in sys.modules:
        change(sys.modules[wanted])
    else:
        sys.meta_path.insert(0, Finder())
