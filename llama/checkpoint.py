"""Safetensors files, checked against the config before any weight is loaded."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from streamscope.llama.config import Config
from streamscope.llama.errors import CheckpointError
from streamscope.llama.files import ModelFiles
from streamscope.llama.weights import EMBEDDING, HEAD, expected_tensors
from streamscope.runtime.operations import Shape

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class _Entry:
    path: Path
    name: str
    shape: Shape
    dtype: str


class Checkpoint:
    def __init__(self, files: ModelFiles, config: Config) -> None:
        self._name = files.name
        self._entries = {
            entry.name: entry
            for path in _weight_files(files)
            for entry in _read_header(path)
            if not entry.name.endswith("rotary_emb.inv_freq")  # old checkpoints saved what we recompute
        }
        self.config = self._settle_tying(config)
        self._check(expected_tensors(self.config))

    @property
    def dtype(self) -> torch.dtype:
        """That of most of the matrices."""
        counts = Counter(entry.dtype for entry in self._entries.values() if len(entry.shape) == 2)
        return _DTYPES[counts.most_common(1)[0][0]]

    def tensor(self, name: str, shape: Shape = ()) -> torch.Tensor:
        entry = self._entries[name]
        # Mapped anew each time, so that the pages already copied do not stay in this process's memory.
        with safe_open(entry.path, framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(entry.name)
        return tensor

    def _settle_tying(self, config: Config) -> Config:
        """A tied table may be stored under either name, or both. Two that differ are not tied after all."""
        if config.tied_embeddings and HEAD in self._entries:
            if EMBEDDING in self._entries and not torch.equal(self.tensor(HEAD), self.tensor(EMBEDDING)):
                return replace(config, tied_embeddings=False)
            self._entries[EMBEDDING] = self._entries.pop(HEAD)
        return config

    def _check(self, expected: dict[str, Shape]) -> None:
        for name, entry in self._entries.items():
            if entry.dtype not in _DTYPES:
                raise CheckpointError(
                    f"{entry.path}: {name} is {entry.dtype}, so the weights are quantized. "
                    "Use the model's fp32, fp16 or bf16 original."
                )
        remedy = "The weights and config.json must be those of one Llama model."
        if missing := sorted(expected.keys() - self._entries.keys()):
            raise CheckpointError(f"{self._name} lacks the tensor {_some(missing)}. {remedy}")
        if unused := sorted(self._entries.keys() - expected.keys()):
            raise CheckpointError(
                f"{self._name} has the tensor {_some(unused)}, which we would ignore. {remedy}"
            )
        for name, shape in expected.items():
            if (entry := self._entries[name]).shape != shape:
                raise CheckpointError(
                    f"{entry.path}: {name} is {list(entry.shape)}, not {list(shape)}. {remedy}"
                )


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _weight_files(files: ModelFiles) -> list[Path]:
    if files.find(_SINGLE_FILE) or not files.find(_INDEX):
        return [files.require(_SINGLE_FILE)]
    weight_map = files.json(_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{files.name}: {_INDEX} has no weight_map. Fetch the file again.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CheckpointError(f"{files.name}: {_INDEX} names {shard!r}, which is not a file beside it")
    return [files.require(shard) for shard in sorted(set(weight_map.values()))]


def _read_header(path: Path) -> list[_Entry]:
    try:
        with path.open("rb") as raw:
            if raw.read(24).startswith(b"version https://git-lfs"):
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [_Entry(path, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()]
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Fetch the file again.") from error
