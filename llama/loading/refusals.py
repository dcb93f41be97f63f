"""Recognises the forms of a model that we do not load, so that a refusal can name the one at hand."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from streamscope.llama.errors import CheckpointError

_USE_THE_ORIGINAL = (
    "Use the model's fp32, fp16 or bf16 original, in safetensors: --weights can quantize that."
)
_GGUF = f"is GGUF, llama.cpp's format, which is not supported. {_USE_THE_ORIGINAL}"
_PICKLE = (
    "is a pickle, which can run code when it is opened, so it never is. Use a copy of the model in "
    "safetensors; if you trust this one, transformers' save_pretrained writes such a copy."
)
_BY_CONTENT = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. In its folder, run: git lfs pull",
    b"GGUF": _GGUF,
    b"PK\x03\x04": _PICKLE,  # torch.save writes a zip file
}
_BY_NAME = {
    "adapter_config.json": "belongs to an adapter, not a whole model. Merge it into its base model first.",
    "*.gguf": _GGUF,
    "*.safetensors": (
        "is there, but a model needs config.json, and either model.safetensors or the shards that "
        "model.safetensors.index.json lists. Fetch the missing file."
    ),
    **dict.fromkeys(["*model*.bin", "*.pth", "*.pt", "*.ckpt"], _PICKLE),
}
# The last part of a tensor's name shows which quantizer made it, whatever the config says.
_BY_TENSOR = {
    "g_idx": "GPTQ",
    "qweight": "GPTQ or AWQ",
    "q_weight": "EXL2",
    "SCB": "bitsandbytes, 8-bit",
    "absmax": "bitsandbytes, 4-bit",
    "weight_packed": "compressed-tensors",
    "weight_scale_inv": "FP8",
    "weight_scale": "FP8 or INT8",
    "scales": "MLX",
}


def quantized(source: object, method: object) -> CheckpointError:
    return CheckpointError(f"{source}: the weights are quantized ({method}). {_USE_THE_ORIGINAL}")


def refuse_by_content(path: Path, start: bytes) -> None:
    for signature, explanation in _BY_CONTENT.items():
        if start.startswith(signature):
            raise CheckpointError(f"{path} {explanation}")


def refuse_by_tensor_names(source: object, names: Iterable[str]) -> None:
    by_ending = {name.rpartition(".")[2]: name for name in names}
    for ending, method in _BY_TENSOR.items():
        if ending in by_ending:
            raise quantized(source, f"{method}, going by {by_ending[ending]}")


def explain_absence(present: list[str]) -> str:
    """Why a model with these files lacks one that we need, and what to do about it."""
    for pattern, explanation in _BY_NAME.items():
        for name in present:
            if fnmatch(name.lower(), pattern):
                return f"{name} {explanation}"
    return "Name a model in the transformers format, with config.json and safetensors weights."
