"""What a recording says about the model and the machine."""

import platform
from datetime import date
from typing import Any

import torch
import triton

from streamscope.llama.model import Model
from streamscope.runtime.device import Device
from streamscope.tracing.records import RunInfo


def describe_run(name: str, device: Device[Any], model: Model | None, bandwidth: float | None) -> RunInfo:
    software = f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}"
    return RunInfo(
        model=name,
        dtype=str(model.dtype if model else torch.float32).removeprefix("torch."),
        device=device.kind,
        machine=device.hardware(),
        software=software,
        date=date.today().isoformat(),
        n_layers=model.config.n_layers if model else 0,
        bandwidth=bandwidth,
        timing=device.timing_note,
        modelled=list(device.modelled),
    )
