"""Finds a model's chat template, and has `template_sandbox.py` render it."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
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
        if isinstance(texts := _sandbox_of(os.getpid()).answer(request), str):
            raise self._failure(texts)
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


class _Sandbox:
    """One process renders every prompt, since starting it takes a hundred times as long as rendering."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._end)

    def answer(self, request: str) -> list[str] | str:
        with self._lock:
            process, line = self._running(), ""
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                    line = process.stdout.readline()
            finally:
                if not line.endswith("\n"):  # also after ctrl+c, or the next prompt would get this answer
                    self._end()
        if process.returncode == -signal.SIGPROF:
            return f"it was still running after {template_sandbox.LIMIT_S} seconds"
        return json.loads(line) if line.endswith("\n") else f"exit code {process.returncode}"

    def _running(self) -> subprocess.Popen[str]:
        if not self._process or self._process.poll() is not None:
            self._end()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", template_sandbox.__file__],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        return self._process

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
            process.wait()


@cache
def _sandbox_of(process_id: int) -> _Sandbox:
    """A forked child must not share its parent's."""
    return _Sandbox()


def _with_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates know a model's earlier thoughts by different names, so transformers gives them under each."""
    names = ("reasoning_content", "thinking", "reasoning")
    found = [message[name] for name in names if message.get(name) is not None]
    return {"thinking": found[0], **message, "reasoning_content": found[0]} if found else dict(message)
