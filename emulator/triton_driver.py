"""The driver that Triton's tutorials ask about the GPU."""

from types import SimpleNamespace
from typing import Any

import torch
import triton

from streamscope.emulator.api import CAPABILITY
from streamscope.emulator.gpu import gpu, unsupported
from streamscope.emulator.memory import CUDA

_CACHE_BYTES = 32 << 20


class Driver:
    """`triton.runtime.driver.active`."""

    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _properties(self, device: int) -> dict[str, int]:
        """The limits are an A100's, for formulas that need some."""
        limits = {"max_num_regs": 65_536, "max_shared_mem": 166_912, "warpSize": 32}
        return {"multiprocessor_count": gpu.n_workers, **limits}

    def get_current_target(self) -> Any:
        return triton.backends.compiler.GPUTarget("cuda", 10 * CAPABILITY[0] + CAPABILITY[1], 32)

    def get_active_torch_device(self) -> torch.device:
        return CUDA

    def get_current_device(self) -> int:
        return 0

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(_CACHE_BYTES // 4, dtype=torch.int32, device=CUDA)

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else unsupported(f"the Triton driver's {name}")
