"""Finds a model's chat template, and has `template_sandbox.py` render it."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.files import ModelFiles, read_text
from streamscope.llama.text import template_sandbox

Messages = Sequence[Mapping[str, Any]]
_LONGEST_ADDITION = 1 << 20  # characters that a template may add to all that it is given


@dataclass(frozen=True)
class ChatTemplate:
    """Writes a conversation as the text that the model was trained on."""

    source: Any  # its text, or several texts by name; checked late, so that --raw works with a broken one
    origin: str

    @classmethod
    def find(cls, files: ModelFiles) -> "ChatTemplate | None":
        if path := files.find("chat_template.jinja"):
            return cls(read_text(path), str(path))
        for name in ("tokenizer_config.json", "chat_template.json"):
            if source := files.json(name).get("chat_template"):
                return cls(source, f"{name} of {files.name}")
        return None

    def render(self, conversations: list[Messages], named_tokens: dict[str, str]) -> list[str]:
        """Each conversation as text, up to where the assistant's answer starts."""
        plain = [[_with_reasoning(message) for message in each] for each in conversations]
        arguments = [self._default(), plain, named_tokens]
        request = json.dumps(arguments, default=lambda x: f"<{type(x).__name__}>")
        result = _run_sandbox(request)
        if result.returncode == -signal.SIGKILL:
            raise self._failure(f"it was still running after {template_sandbox.LIMIT_S} seconds")
        if result.returncode:
            raise self._failure(result.stderr.strip()[-500:] or f"exit code {result.returncode}")
        texts: list[str] = json.loads(result.stdout)
        if len(texts[0]) > len(request) + _LONGEST_ADDITION:
            raise self._failure(f"it wrote {len(texts[0]):,} characters")
        return texts

    def _default(self) -> str:
        source = self.source
        if isinstance(source, list) and all(isinstance(each, dict) for each in source):
            source = {str(each.get("name")): each.get("template") for each in source}
        if isinstance(source, dict):
            source = source.get("default")
        if not isinstance(source, str):
            raise self._failure("it holds no default template")
        return source

    def _failure(self, cause: str) -> CheckpointError:
        return CheckpointError(f"the chat template failed ({self.origin}): {cause}. Use --raw to go without.")


@lru_cache(maxsize=1)  # a command checks its prompt before it loads the weights, and then needs it again
def _run_sandbox(request: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-S", template_sandbox.__file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        command, input=request, capture_output=True, text=True, errors="replace", env=environment
    )


def _with_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates know a model's earlier thoughts by different names, so transformers gives them under each."""
    names = ("reasoning_content", "thinking", "reasoning")
    found = [message[name] for name in names if message.get(name) is not None]
    return {"thinking": found[0], **message, "reasoning_content": found[0]} if found else dict(message)
