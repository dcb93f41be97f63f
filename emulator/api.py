"""The rest of `torch.cuda`, by torch's names: the queries that scripts begin with, memory and seeds."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from streamscope.common.host_limits import available_memory, total_memory
from streamscope.emulator import legacy_types, memory_stats, nvtx, seeds, streams
from streamscope.emulator.gpu import gpu
from streamscope.emulator.memory import CUDA
from streamscope.emulator.queues import Work
from streamscope.emulator.streams import check_device
from streamscope.tracing.records import OpInfo

CAPABILITY = (8, 0)  # what our compiler asks Triton's front end for
_CYCLES_A_SECOND = 1.5e9


@dataclass
class DeviceProperties:
    name: str
    total_memory: int
    multi_processor_count: int
    major: int = CAPABILITY[0]
    minor: int = CAPABILITY[1]
    warp_size: int = 32
    # Libraries choose their kernels by these. They are an A100's, as the capability is.
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    L2_cache_size: int = 40 << 20
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65_536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 163 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    is_integrated: int = 0

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the device property {name} is not supported by `streamscope run` without a GPU"
        )


def get_device_properties(device: Any = None) -> DeviceProperties:
    try:
        check_device(device)
    except torch.AcceleratorError:
        raise AssertionError("Invalid device id") from None
    return DeviceProperties("streamscope's cpu device", total_memory(), gpu.n_workers)


def set_sync_debug_mode(debug_mode: int | str) -> None:
    modes: dict[int | str, int] = {"default": 0, "warn": 1, "error": 2, 0: 0, 1: 1, 2: 2}
    if debug_mode not in modes:
        raise RuntimeError("invalid value of debug_mode, expected one of `default`, `warn`, `error`")
    gpu.sync_debug_mode = modes[debug_mode]


def _sleep(cycles: int) -> None:
    info = OpInfo("kernel", "_sleep", kernel="_sleep", dtype="cycles")
    gpu.launch(
        "_sleep",
        lambda: [Work(info, (), lambda: time.sleep(cycles / _CYCLES_A_SECOND), amounts=(0, int(cycles)))],
    )


def _manual_seed(seed: int) -> None:
    seeds.default.manual_seed(int(seed))


def _seed() -> None:
    seeds.default.seed()


def _set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    seeds.default.set_state(new_state)


class device(AbstractContextManager[None]):
    """There is only one to choose."""

    def __init__(self, device: Any) -> None:
        check_device(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


_FROM_STREAMS = """Stream StreamContext Event CUDAGraph graph graph_pool_handle
    current_stream default_stream set_stream synchronize"""
_IN_BOTH = """is_available device_count current_stream set_stream synchronize empty_cache memory_stats
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats
    reset_accumulated_memory_stats"""
# These are Python, and call only what we have replaced.
_TORCHS_OWN = """make_graphed_callables memory_stats memory_summary memory_allocated max_memory_allocated
    memory_reserved max_memory_reserved memory_cached max_memory_cached reset_max_memory_allocated
    reset_max_memory_cached cudart check_error cudaStatus"""

TORCH_CUDA: dict[str, Any] = {
    **{name: getattr(streams, name) for name in _FROM_STREAMS.split()},
    **{name: each for name, each in vars(torch.cuda).items() if name in _TORCHS_OWN.split()},
    "stream": streams.StreamContext,
    "is_current_stream_capturing": lambda: streams.current_stream().is_capturing(),
    "set_sync_debug_mode": set_sync_debug_mode,
    "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
    "_sleep": _sleep,
    "_cudart": nvtx.Runtime(),
    **legacy_types.TYPES,
    # The device
    "is_available": lambda: True,
    "is_initialized": lambda: bool(gpu.queues),
    "init": lambda: gpu.current and None,
    "_lazy_init": lambda: None,
    "_is_in_bad_fork": lambda: gpu.is_forked,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    **dict.fromkeys(["_exchange_device", "_maybe_exchange_device"], lambda index: min(index, 0)),
    "set_device": check_device,
    "device": device,
    "device_of": lambda tensor: device(None),
    "get_device_properties": get_device_properties,
    "get_device_name": lambda device=None: get_device_properties(device).name,
    "get_device_capability": lambda device=None: get_device_properties(device) and CAPABILITY,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_tf32_supported": lambda: True,
    "get_arch_list": lambda: [f"sm_{CAPABILITY[0]}{CAPABILITY[1]}"],
    # Its memory
    "memory_stats_as_nested_dict": memory_stats.as_nested_dict,
    "reset_peak_memory_stats": memory_stats.reset_peaks,
    "reset_accumulated_memory_stats": memory_stats.reset_totals,
    "mem_get_info": lambda device=None: (available_memory(), get_device_properties(device).total_memory),
    **dict.fromkeys(["empty_cache", "ipc_collect"], lambda: None),
    "device_memory_used": torch.cuda.memory_allocated,
    "get_allocator_backend": lambda: "native",
    # Its random numbers
    **dict.fromkeys(["manual_seed", "manual_seed_all"], _manual_seed),
    **dict.fromkeys(["seed", "seed_all"], _seed),
    "initial_seed": seeds.default.initial_seed,
    "default_generators": (seeds.default,),
    "get_rng_state": lambda device="cuda": seeds.default.get_state(),
    "get_rng_state_all": lambda: [seeds.default.get_state()],
    "set_rng_state": _set_rng_state,
    "set_rng_state_all": lambda new_states: _set_rng_state(*new_states),
}

# Libraries decide by these what a GPU can do. A build of torch for CPUs has none.
CUDA_VERSION, CUDNN_VERSION = torch.version.cuda or "12.8", 91_000

TORCH_ACCELERATOR: dict[str, Any] = {
    **{name: TORCH_CUDA[name] for name in _IN_BOTH.split()},
    "current_accelerator": lambda check_available=False: torch.device(CUDA.type),
    **dict.fromkeys(["current_device_index", "current_device_idx"], lambda: 0),
    **dict.fromkeys(["set_device_index", "set_device_idx"], check_device),
    "get_memory_info": TORCH_CUDA["mem_get_info"],
    "device_index": device,
}
