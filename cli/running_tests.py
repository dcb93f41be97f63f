"""Tells the race check which test is running, under pytest and unittest. For pytest, this is a plugin.

PYTEST_DONT_REWRITE
"""

import sys
import unittest
from typing import Any

from streamscope.emulator.gpu import gpu
from streamscope.emulator.import_hooks import before, when_imported


def install() -> None:
    before(unittest.TestResult, "startTest", lambda _, test: gpu.begin_test(test.id()))
    before(unittest.TestResult, "stopTest", lambda *_: gpu.begin_test(""))
    when_imported("_pytest.config", _add_plugin)


def _add_plugin(config: Any) -> None:
    config.default_plugins += (__name__,)
    for name, module in list(sys.modules.items()):
        if name.startswith(("streamscope.emulator.", "torch._ops", "torch.autograd.function")):
            vars(module)["__tracebackhide__"] = True


def pytest_cmdline_main(config: Any) -> None:
    if config.getoption("dist", "no") != "no" and config.getoption("tx", None):
        # With no device, CUDA tests would skip themselves, and the run would pass.
        sys.exit("streamscope: xdist's workers would have no device. Add -n 0, to test in one process.")


def pytest_runtest_logstart(nodeid: str) -> None:
    gpu.begin_test(nodeid)


def pytest_runtest_teardown(item: Any) -> None:
    """After a fault nothing works, as on a GPU. So every later test would fail too."""
    gpu.let_all_finish()
    gpu.notice_fault()
    try:
        gpu.check_usable()
    except RuntimeError:
        item.session.shouldfail = f"the device faulted in {item.nodeid}, so no later test can use it"


def pytest_runtest_logfinish() -> None:
    gpu.begin_test("")
