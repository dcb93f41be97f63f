"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import webencodings

from streamscope.common.limits import LARGEST_MODEL_TEXT
from streamscope.common.units import size
from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.refusals import explain_absence, refuse_by_content

OPTIONAL_TOKENIZER_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
    "special_tokens_map.json",
)


class ModelFiles(ABC):
    """Where a model's files are: a `Folder`, or a `HubRepo`."""

    name: str
    config_name = "config.json"
    is_remote = False  # whether finding a file may mean downloading it

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """The file on this machine, or None if the model has none of that name."""

    @abstractmethod
    def listing(self) -> list[str]:
        """The names of its files, as far as they can be had. Only for explaining a refusal."""

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise CheckpointError(f"{self.name} has no {filename}. {explain_absence(self.listing())}")

    def json(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the file is absent."""
        path = self.find(filename)
        return read_json(path) if path else {}


class Folder(ModelFiles):
    """A model on this machine, named by its folder or by a file in it."""

    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        self.name = str(self._folder)
        if path.suffix.lower() == ".gguf" and path.is_file():  # any weights beside it are not the ones meant
            raise CheckpointError(f"{self.name}: {explain_absence([path.name])}")
        if path.suffix.lower() == ".safetensors" and path.is_file() and not self._would_load(path.name):
            raise CheckpointError(
                f"{path} is not what its folder's model is loaded from. If it is a whole model, give it "
                "a folder of its own, as model.safetensors. If it is an adapter, merge it into its base "
                "model first."
            )
        if path.is_file() and path.suffix.lower() == ".json" and "model_type" in read_json(path):
            self.config_name = path.name  # a config by itself is enough for random weights

    def find(self, filename: str) -> Path | None:
        path = self._folder / filename
        if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
            raise CheckpointError(f"{path} is a link to nothing. Copy the model again, with cp -rL.")
        return path if os.path.isfile(path) else None  # noqa: PTH113 (Path.is_file raises for a long name)

    def _would_load(self, filename: str) -> bool:
        if self.find("model.safetensors"):
            return filename == "model.safetensors"
        shards = self.json("model.safetensors.index.json").get("weight_map")
        return not isinstance(shards, dict) or filename in shards.values()  # else a later message says more

    def listing(self) -> list[str]:
        with suppress(OSError):
            return sorted(path.name for path in self._folder.iterdir())
        return []


def read_bytes(path: Path, count: int = -1) -> bytes:
    """A file, or its start. One that is really of another format is refused."""
    try:
        if count < 0 and (n_bytes := path.stat().st_size) > LARGEST_MODEL_TEXT:
            limit = f"such a file is at most {size(LARGEST_MODEL_TEXT)}"
            raise CheckpointError(f"{path} is {size(n_bytes)}, and {limit}. Fetch it again.")
        with path.open("rb") as file:
            content = file.read(count)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
    refuse_by_content(path, content)
    return content


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says."""
    try:
        return str(webencodings.decode(read_bytes(path), "utf-8", errors="strict")[0])
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}): correct it, or fetch it again") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object: fetch the file again")
    return content
