"""A model's chat template. It comes from a download, so it is rendered in Jinja's sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from streamscope.llama.errors import CheckpointError
from streamscope.llama.files import ModelFiles, read_text


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    @classmethod
    def find(cls, files: ModelFiles) -> "ChatTemplate | None":
        path, legacy = files.find("chat_template.jinja"), files.json("chat_template.json")
        settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        source: Any = (
            read_text(path) if path else settings.get("chat_template") or legacy.get("chat_template")
        )
        if source is None:
            return None
        if isinstance(source, list):  # several, by name
            named = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
            source = named.get("default")
        if not isinstance(source, str):
            raise CheckpointError(f"{files.name} has a chat_template that holds no default template")
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token")
        }
        return cls(source, {name: token for name, token in tokens.items() if isinstance(token, str)})

    def render(self, messages: list[dict[str, str]]) -> str:
        """The conversation as text, up to where the assistant's answer starts."""
        # The settings and helpers that templates written for transformers rely on.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            return environment.from_string(self._source).render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise CheckpointError(
                f"the model's chat template failed: {error}. Use --raw to go without."
            ) from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
