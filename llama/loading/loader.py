"""`load` and `load_tokenizer`, and the steps that they take."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from streamscope.common.switches import Switches
from streamscope.llama.config import Config
from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.checkpoint import Checkpoint
from streamscope.llama.loading.config import read_config, read_stop_ids
from streamscope.llama.loading.files import Folder, ModelFiles
from streamscope.llama.loading.hub import HubRepo, Progress
from streamscope.llama.loading.memory import require_room
from streamscope.llama.loading.refusals import quantized
from streamscope.llama.model import Model
from streamscope.llama.text.tokenizer import Tokenizer
from streamscope.llama.weights import TensorSource, Weights, random_tensors, upload_weights
from streamscope.runtime.device import Device
from streamscope.runtime.devices import open_device

DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    model: str | os.PathLike[str],
    device: str = "auto",
    dtype: str = "auto",
    *,
    revision: str | None = None,
    weights: str = "auto",
) -> Model:
    """Load a checkpoint from a Hugging Face hub id or a folder. It needs no tokenizer.

    `device` is auto, cuda, cuda:N, cpu or interpreter; "cuda:0,cuda:1" spreads the layers over those GPUs.
    `dtype` is auto, float32, bfloat16 or float16.
    `revision` is a branch, tag or commit of a hub model. `weights` is auto, or int8 or int4 to quantize them.
    """
    requested_dtype, quantization = parse_dtype(dtype), Switches(weights=weights).weights
    opened_device = open_device(device)  # before `locate`, so that a mistake costs no download
    return load_checkpoint(locate(model, revision=revision), opened_device, requested_dtype, quantization)


def load_tokenizer(model: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Load the tokenizer and the chat template of the same model. It needs no weights."""
    return Tokenizer(locate(model, revision=revision))


def parse_dtype(name: str) -> torch.dtype | None:
    key = str(name).removeprefix("torch.")
    if key not in DTYPES:
        raise ValueError(f"unknown dtype {name!r}: use {', '.join(DTYPES)}")
    return DTYPES[key]


def locate(
    model: str | os.PathLike[str], progress: Progress | None = None, *, revision: str | None = None
) -> ModelFiles:
    # os.path, since Path's versions raise for an unknown user and for a name that is too long.
    name, path = os.fspath(model), os.path.expanduser(model)  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110
        return HubRepo(name, progress, revision)
    if revision is not None:
        raise CheckpointError(f"{name} is on this machine, and only a hub model has a revision: leave it out")
    return Folder(Path(path))


def check_cheaply(
    files: ModelFiles,
    config: Config,
    device: Device,
    dtype: torch.dtype | None,
    n_ctx: int = 0,
    quantization: str = "auto",
) -> None:
    """Refuse all that can be refused without downloading or loading a weight."""
    if not files.is_remote:
        checkpoint = Checkpoint(files, config)
        config, stored = checkpoint.config, checkpoint.dtype
    elif files.find("quantize_config.json"):
        raise quantized(files.name, "GPTQ, going by its quantize_config.json")
    else:  # a config may misstate the weights' dtype, so assume the smallest until they are here
        stored = torch.bfloat16
    require_room(config, device, device.choose_dtype(dtype, stored), n_ctx, quantization)


def load_checkpoint(
    files: ModelFiles, device: Device, dtype: torch.dtype | None = None, quantization: str = "auto"
) -> Model:
    config, stop_ids = read_config(files), read_stop_ids(files)
    if files.is_remote:
        check_cheaply(files, config, device, dtype, quantization=quantization)
    checkpoint = Checkpoint(files, config)
    dtype = device.choose_dtype(dtype, checkpoint.dtype)
    model = model_from(checkpoint.config, checkpoint.tensor, device, dtype, quantization)
    return replace(model, stop_ids=stop_ids, files=files)


def random_model(
    config: Config, device: Device, dtype: torch.dtype | None = None, quantization: str = "auto"
) -> Model:
    """A model of this shape with random weights. No token of its noise means "stop"."""
    dtype = device.choose_dtype(dtype, torch.bfloat16)
    return model_from(config, random_tensors(), device, dtype, quantization)


def model_from(
    config: Config, source: TensorSource, device: Device, dtype: torch.dtype, quantization: str = "auto"
) -> Model:
    def upload(quantization: str) -> Weights:
        require_room(config, device, dtype, quantization=quantization)
        return upload_weights(config, source, device, dtype, quantization)

    return Model(config, upload(quantization), device, dtype, quantization=quantization, reload=upload)
