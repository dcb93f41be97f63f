"""What the steps of gpu_check.py have in common."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from streamscope.cli.survey import config_of
from streamscope.llama.loading.config import Config
from streamscope.llama.model import Model
from streamscope.llama.weights import random_tensors, upload_weights
from streamscope.runtime.device import Device
from streamscope.runtime.devices import open_device
from streamscope.runtime.operations import Shape


class Finding(NamedTuple):
    text: str
    holds: bool | None = None  # None for a figure, which can neither pass nor fail


@dataclass
class Setting:
    device: str
    recordings: Path
    models: list[str]  # all are timed; everything else uses the first
    tokens: dict[str, list[int]] = field(default_factory=dict)  # what each run of the switches generated

    def open(self) -> Device[Any]:
        return open_device(self.device)

    def config(self, name: str | None = None) -> Config:
        return config_of(name or self.models[0], lambda *_: None)


def quick_model(config: Config, device: Device[Any]) -> Model:
    """Random weights. Each layer has its own copy of the same ones: 8 billion draws would take a minute."""
    dtype, draw = device.choose_dtype(None, torch.bfloat16), random_tensors()
    drawn: dict[Shape, torch.Tensor] = {}

    def tensor(name: str, shape: Shape) -> torch.Tensor:
        if shape not in drawn:
            drawn[shape] = draw(name, shape).to(dtype)
        return drawn[shape]

    return Model(config, upload_weights(config, tensor, device, dtype), device, dtype, frozenset())
