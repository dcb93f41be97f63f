"""A model's chat template. It comes from a download, so it is rendered in Jinja's sandbox."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.files import ModelFiles, read_text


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

    def render(self, messages: list[Mapping[str, str]], named_tokens: dict[str, str]) -> str:
        """The conversation as text, up to where the assistant's answer starts."""
        # The settings and helpers that templates written for transformers rely on.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        try:
            return environment.from_string(self._default()).render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **named_tokens
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise CheckpointError(
                f"the chat template failed ({self.origin}): {error}. Use --raw to go without."
            ) from error

    def _default(self) -> str:
        source = self.source
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}
        if isinstance(source, dict):
            source = source.get("default")
        return source if isinstance(source, str) else _refuse("it holds no default template")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to be understood."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
