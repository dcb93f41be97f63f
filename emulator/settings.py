"""torch's global settings. A GPU reads them at a launch, but our CPU operation reads them as it runs.

So queued work finishes before a setting changes, and a graph remembers the settings of its capture.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_C: Any = torch._C
# How to read each setting that can change a result, and how to put it back.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (torch.get_default_dtype, _C._set_default_dtype),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        partial(lambda plain, mode: plain(mode[0], warn_only=mode[1]), _C._set_deterministic_algorithms),
    ),
    *(
        (getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))
        for name in (
            "mkldnn_enabled",
            "mkldnn_deterministic",
            "nnpack_enabled",
            "cpu_allow_fp16_reduced_precision_reduction",
        )
    ),
    *(
        (
            partial(_C._get_fp32_precision_getter, "mkldnn", op),
            partial(_C._set_fp32_precision_setter, "mkldnn", op),
        )
        for op in ("matmul", "conv")
    ),
]
# All that changes them, or another global of the CPU's operations.
SETTERS = {
    _C: """_set_default_dtype _set_default_tensor_type _set_deterministic_algorithms _set_mkldnn_enabled
        _set_deterministic_fill_uninitialized_memory _set_mkldnn_deterministic _set_nnpack_enabled
        _set_cpu_allow_fp16_reduced_precision_reduction _set_onednn_allow_tf32 _set_fp32_precision_setter
        _set_float32_matmul_precision _set_qengine""",
    torch: "set_num_threads",
    torch.backends.ContextProp: "__set__",
}

Settings = tuple[Any, ...]


def current() -> Settings:
    return tuple(read() for read, _ in _SETTINGS)


def run_under(settings: Settings, function: Callable[[], object]) -> None:
    """Nothing else may run meanwhile, unless they are the current ones."""
    changes = [each for each in zip(_SETTINGS, settings, current(), strict=True) if each[1] != each[2]]
    for (_, write), wanted, _ in changes:
        write(wanted)
    try:
        function()
    finally:
        for (_, write), _, before in changes:
            write(before)
