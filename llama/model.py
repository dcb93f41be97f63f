"""Loading: from a hub id or a folder to weights on a device."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from streamscope.llama.checkpoint import Checkpoint
from streamscope.llama.config import Config, parse_config, parse_stop_ids
from streamscope.llama.files import Folder, ModelFiles, read_json
from streamscope.llama.hub import HubRepo, Progress
from streamscope.llama.weights import Weights, random_tensors, upload_weights
from streamscope.runtime.device import Device
from streamscope.runtime.devices import open_device
from streamscope.runtime.launch import Launch

DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """Weights on a device. Any number of contexts can share them."""

    config: Config
    weights: Weights
    device: Device[Any]
    dtype: torch.dtype
    stop_ids: frozenset[int]
    rewrite: Callable[[Launch], Launch] = lambda launch: launch  # how a learner's kernel takes our place


def load(model: str | os.PathLike[str], device: str = "auto", dtype: str = "auto") -> Model:
    """Load a Llama checkpoint from a Hugging Face hub id or a folder. It needs no tokenizer.

    `device` is auto, cuda, cuda:N, cpu or interpreter. `dtype` is auto, float32, bfloat16 or float16.
    """
    requested, opened = parse_dtype(dtype), open_device(device)
    return load_checkpoint(locate(model), opened, requested)


def parse_dtype(name: str) -> torch.dtype | None:
    key = str(name).removeprefix("torch.")
    if key not in DTYPES:
        raise ValueError(f"unknown dtype {name!r}: use {', '.join(DTYPES)}")
    return DTYPES[key]


def locate(model: str | os.PathLike[str], progress: Progress | None = None) -> ModelFiles:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return Folder(path) if os.fspath(model) and path.exists() else HubRepo(os.fspath(model), progress)


def read_config(files: ModelFiles) -> Config:
    path = files.require(files.config_name)
    return parse_config(read_json(path), str(path))


def load_checkpoint(files: ModelFiles, device: Device[Any], dtype: torch.dtype | None = None) -> Model:
    config = read_config(files)
    stop_ids = parse_stop_ids(files.json(files.config_name), files.json("generation_config.json"))
    checkpoint = Checkpoint(files, config)
    dtype = device.choose_dtype(dtype, checkpoint.dtype)
    weights = upload_weights(checkpoint.config, checkpoint.tensor, device, dtype)
    return Model(checkpoint.config, weights, device, dtype, stop_ids)


def random_model(config: Config, device: Device[Any], dtype: torch.dtype | None = None) -> Model:
    """A model of this shape with random weights. No token of its noise means "stop"."""
    dtype = device.choose_dtype(dtype, torch.bfloat16)
    return Model(config, upload_weights(config, random_tensors(), device, dtype), device, dtype, frozenset())
