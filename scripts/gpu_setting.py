"""What the steps of gpu_check.py have in common."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from streamscope.cli.survey import config_of
from streamscope.llama.config import Config
from streamscope.runtime.device import Device
from streamscope.runtime.devices import open_device

LEAST_SPEED_KEPT = 0.9  # by a traced run on a GPU


class Finding(NamedTuple):
    text: str
    holds: bool | None = None  # None for a figure, which can neither pass nor fail


@dataclass
class Setting:
    device: str
    recordings: Path
    models: list[str]  # all are timed; everything else uses the first
    tokens: dict[str, list[int]] = field(default_factory=dict)  # what each run of the switches generated

    def open(self) -> Device:
        return open_device(self.device)

    def config(self, name: str | None = None) -> Config:
        return config_of(name or self.models[0], lambda *_: None)
