"""`torch.profiler` for a script."""

from typing import Any

import torch

from streamscope.emulator.gpu import unsupported


def install() -> None:
    plain: Any = torch.profiler.profile.start

    def start(profiler: Any) -> None:
        if torch.profiler.ProfilerActivity.CUDA in profiler.activities:
            raise unsupported("torch.profiler's CUDA activity")
        plain(profiler)

    torch.profiler.profile.start = start  # type: ignore[assignment, method-assign]
