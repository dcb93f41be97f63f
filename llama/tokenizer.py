"""From a prompt to token ids, and from a stream of ids back to text."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import tokenizers

from streamscope.llama.chat_template import ChatTemplate
from streamscope.llama.errors import CheckpointError
from streamscope.llama.files import ModelFiles, read_text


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


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        path = files.find("tokenizer.json")
        if path is None:
            raise CheckpointError(
                f"{files.name} has no tokenizer.json, which is needed to turn text into tokens"
            )
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a tokenizer ({error}): fetch the file again") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._template = ChatTemplate.find(files)

    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt:
        """As a chat turn, unless `raw` or the model has no chat template."""
        if raw or self._template is None:
            if system is not None:
                raise ValueError("a system message needs a chat template, and this prompt is raw text")
            return Prompt(self._tokenizer.encode("".join([*chain(*earlier), prompt])).ids, is_continued=True)
        messages = [] if system is None else [{"role": "system", "content": system}]
        for turn in earlier:
            messages += [
                {"role": "user", "content": turn.question},
                {"role": "assistant", "content": turn.answer},
            ]
        text = self._template.render([*messages, {"role": "user", "content": prompt}])
        return Prompt(
            self._tokenizer.encode(text, add_special_tokens=False).ids
        )  # the template has added them

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))


class IdsAsText:
    """For random weights, whose tokens mean nothing. A prompt is ids, or else stands for its bytes."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode_prompt(
        self, prompt: str, *, system: str | None = None, raw: bool = False, earlier: Sequence[Turn] = ()
    ) -> Prompt:
        return Prompt(
            [token for text in [system or "", *chain(*earlier), prompt] for token in self._ids(text)]
        )

    def _ids(self, text: str) -> list[int]:
        if all(word.isdecimal() for word in text.split()):
            return [int(word) for word in text.split()]
        return [byte % self._vocab_size for byte in text.encode()]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def spell(self, token: int) -> str:
        return str(token)


class TextStream:
    """Turns tokens into text as they come, such that the pieces join to the text of the whole.

    A token cannot be decoded by itself: its leading space may depend on the token before, and a
    character's bytes may be spread over several. So each is decoded after the last piece's tokens.
    """

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._shown = list(before)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        piece = self.held_text()
        if not piece or piece.endswith("\ufffd"):
            return ""
        self._shown, self._held = self._held, []
        return piece

    def held_text(self) -> str:
        """What the tokens held back amount to. At the end of a text, this is its last piece."""
        decode = self._vocabulary.decode
        shown, both = decode(self._shown), decode(self._shown + self._held)
        return both[len(shown) :] if both.startswith(shown) else decode(self._held)
