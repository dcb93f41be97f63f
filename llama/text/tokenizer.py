"""From a prompt to token ids, and from ids back to text."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.files import ModelFiles
from streamscope.llama.text.chat_template import ChatTemplate
from streamscope.llama.text.tokenizer_files import read_tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Prompt(NamedTuple):
    ids: list[int]
    is_continued: bool = False  # the output goes on with the same text, instead of answering it


class Turn(NamedTuple):
    question: str
    answer: str


class Vocabulary(Protocol):
    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def spell(self, token: int) -> str:
        """One token by itself, special ones included."""

    def is_open_ended(self, token: int) -> bool:
        """Whether a text that ends with this token may read differently once the next one is there."""


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        self._encoder, self._named_tokens, self._template = read_tokenizer(files)
        self._name = files.name
        added = self._encoder.get_added_tokens_decoder()
        self._special_ids = {i for i, token in added.items() if token.special}
        self.stop_ids = frozenset(self._named_id("eos_token"))  # a fine-tune may name its own only here

    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt:
        """As a chat turn, unless `raw` or the model has no chat template."""
        if self._template and not raw:
            return self._encode_chat(self._template, prompt, system, earlier)
        if system is not None:
            problem = "a system message needs a chat template"
            if self._template:
                raise ValueError(f"{problem}: leave out --raw or --system")
            raise ValueError(f"{problem}: this model has none, so leave out --system")
        ids = self._encoder.encode("".join([*chain(*earlier), prompt])).ids
        return Prompt(ids or self._named_id("bos_token"), is_continued=True)  # a model needs one token

    def _encode_chat(
        self, template: ChatTemplate, prompt: str, system: str | None, earlier: Sequence[Turn]
    ) -> Prompt:
        messages = [] if system is None else [{"role": "system", "content": system}]
        for turn in earlier:
            messages.append({"role": "user", "content": turn.question})
            messages.append({"role": "assistant", "content": turn.answer})

        def asking(question: str) -> str:
            return template.render([*messages, {"role": "user", "content": question}], self._named_tokens)

        text = asking(prompt)
        if text == asking(f"?{prompt}"):
            raise CheckpointError(
                f"{self._name}: the chat template leaves the question out. Use --raw to go without."
            )
        # The template has written the special tokens. Adding them again would give two of BOS.
        return Prompt(self._encoder.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens give no text, and neither do the spare rows of a padded vocabulary."""
        return str(self._encoder.decode(list(ids), skip_special_tokens=True))

    def spell(self, token: int) -> str:
        before = self._encoder.encode("a", add_special_tokens=False).ids  # or a leading space would be lost
        text = str(self._encoder.decode([*before, token], skip_special_tokens=False))
        return text.removeprefix(self.decode(before))

    def is_open_ended(self, token: int) -> bool:
        # SentencePiece's byte tokens are decoded a run at a time, and one stray byte spoils its whole run.
        # A token that gives no text does not end the run.
        piece = self._encoder.id_to_token(token)
        return piece is None or token in self._special_ids or bool(_BYTE_TOKEN.fullmatch(piece))

    def _named_id(self, name: str) -> list[int]:
        """That token's id, if the model has such a token."""
        text = self._named_tokens.get(name)
        token = self._encoder.token_to_id(text) if text else None
        return [] if token is None else [token]


class IdsAsText:
    """For random weights, whose tokens mean nothing. A prompt is ids, or else stands for its bytes."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt:
        texts = [system or "", *chain(*earlier), prompt]
        return Prompt([token for text in texts for token in self._ids(text)] or [0])

    def _ids(self, text: str) -> list[int]:
        if all(word.isdecimal() for word in text.split()):
            return [int(word) for word in text.split()]
        return [byte % self._vocab_size for byte in text.encode()]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def spell(self, token: int) -> str:
        return str(token)

    def is_open_ended(self, token: int) -> bool:
        return False
