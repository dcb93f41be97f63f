"""A model's files, in a folder or on the Hugging Face hub."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from streamscope.llama.errors import CheckpointError


class ModelFiles(ABC):
    name: str
    config_name = "config.json"

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """The file on this machine, or None if the model has none of that name."""

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise CheckpointError(f"{self.name} has no {filename}: is it a model in the transformers format?")

    def json(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the file is absent."""
        path = self.find(filename)
        return read_json(path) if path else {}


class Folder(ModelFiles):
    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        self.name = str(self._folder)
        if path.is_file() and path.suffix == ".json" and "model_type" in read_json(path):
            self.config_name = path.name  # a config by itself is enough for random weights

    def find(self, filename: str) -> Path | None:
        path = self._folder / filename
        return path if path.is_file() else None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"cannot read {path} as UTF-8 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}): fetch the file again") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object: fetch the file again")
    return content
