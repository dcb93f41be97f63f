"""From a prompt to token ids, and from ids back to text."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, cycle
from typing import NamedTuple, Protocol

from streamscope.llama.batch import whole_numbers
from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.config import read_stop_ids
from streamscope.llama.loading.files import ModelFiles
from streamscope.llama.text.tokenizer_files import read_tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Prompt(NamedTuple):
    """What the model is given before it generates."""

    ids: list[int]
    is_continued: bool = False  # the output goes on with the same text, instead of answering it


class Turn(NamedTuple):
    """An earlier part of a conversation."""

    question: str
    answer: str


class Vocabulary(Protocol):
    """What generation needs of a tokenizer. Random weights have `IdsAsText` in its place."""

    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt: ...

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def spell(self, token: int) -> str:
        """One token by itself, special ones included."""

    def is_open_ended(self, token: int) -> bool:
        """Whether a text that ends with this token may read differently once the next one is there."""


class Tokenizer:
    """Turns text into a model's token ids, and ids back into text, exactly as transformers does."""

    def __init__(self, files: ModelFiles) -> None:
        self._encoder, self._named_tokens, self._template = read_tokenizer(files)
        self._name = files.name
        added = self._encoder.get_added_tokens_decoder()
        self._special_ids = {i for i, token in added.items() if token.special}
        # The tokens that end an answer. A fine-tune may name its own only in the tokenizer's files.
        self.stop_ids = read_stop_ids(files).union(self._named_id("eos_token"))

    def encode(self, text: str) -> list[int]:
        """A text to be continued, with any token that the model expects before it."""
        return self._ids(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """A conversation in the model's chat template, up to where the assistant's answer starts."""
        if not self._template:
            raise ValueError(f"{self._name} has no chat template: use encode, for a text to be continued")
        if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
            example = [{"role": "user", "content": "Hi"}]
            raise ValueError(f"messages must be a list like {example}, not {messages!r:.80}")
        *earlier, last = messages
        changed = [*earlier, {**last, "content": f"?{last['content']}"}]
        text, other_text = self._template.render([messages, changed], self._named_tokens)
        if last["role"] == "user" and text == other_text:
            raise CheckpointError(
                f"{self._name}: the chat template leaves the question out. Use --raw to go without."
            )
        # The template has written the special tokens. Adding them again would give two of BOS.
        return self._ids(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens give no text, and neither do the spare rows of a padded vocabulary."""
        numbers = whole_numbers(ids, "ids")
        if stray := [token for token in numbers if not 0 <= token < 2**32]:
            raise ValueError(f"{stray[0]} is no token id")
        return str(self._encoder.decode(numbers, skip_special_tokens=True))

    # For the commands. These are not part of the public API.

    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt:
        """As a chat turn, unless `raw` or the model has no chat template."""
        if self._template and not raw:
            turns = [] if system is None else [("system", system)]
            turns += zip(cycle(["user", "assistant"]), [*chain(*earlier), prompt])
            return Prompt(self.encode_chat([{"role": role, "content": text} for role, text in turns]))
        if system is not None:
            problem = "a system message needs a chat template"
            if self._template:
                raise ValueError(f"{problem}: leave out --raw or --system")
            raise ValueError(f"{problem}: this model has none, so leave out --system")
        ids = self.encode("".join([*chain(*earlier), prompt]))
        return Prompt(ids or self._named_id("bos_token"), is_continued=True)  # a model needs one token

    def has_the_ids_of(self, other: "Tokenizer") -> bool:
        return bool(self._encoder.get_vocab() == other._encoder.get_vocab())

    def spell(self, token: int) -> str:
        before = self._encoder.encode("a", add_special_tokens=False).ids  # or a leading space would be lost
        text = str(self._encoder.decode([*before, token], skip_special_tokens=False))
        return text.removeprefix(self.decode(before))

    def is_open_ended(self, token: int) -> bool:
        # SentencePiece's byte tokens are decoded a run at a time, and one stray byte spoils its whole run.
        # A token that gives no text does not end the run.
        piece = self._encoder.id_to_token(token)
        return piece is None or token in self._special_ids or bool(_BYTE_TOKEN.fullmatch(piece))

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            return list(self._encoder.encode(text, add_special_tokens=add_special_tokens).ids)
        except TypeError:  # also for half of a surrogate pair
            raise ValueError(f"only a str of valid Unicode can be encoded, not {text!r:.80}") from None

    def _named_id(self, name: str) -> list[int]:
        """That token's id, if the model has such a token."""
        text = self._named_tokens.get(name)
        token = self._encoder.token_to_id(text) if text else None
        return [] if token is None else [token]


def _is_message(message: object) -> bool:
    keys = ("role", "content")
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in keys)


class IdsAsText:
    """For random weights, whose tokens mean nothing. A prompt is ids, or else stands for its bytes."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt:
        texts = [system or "", *chain(*earlier), prompt]
        return Prompt([token for text in texts for token in self._ids(text)] or [0])

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        return [token for each in messages for token in self._ids(each["content"])] or [0]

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
