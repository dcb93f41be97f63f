"""From a stream of token ids to a stream of text."""

from collections.abc import Sequence

from streamscope.llama.text.tokenizer import Vocabulary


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
        if self._vocabulary.is_open_ended(token):
            return ""
        piece = self._held_text()
        if not piece or piece.endswith("\ufffd"):
            return ""
        self._shown, self._held = self._held, []
        return piece

    def finish(self) -> str:
        """The last piece: whatever was held back, and only once."""
        piece, self._held = self._held_text(), []
        return piece

    def _held_text(self) -> str:
        decode = self._vocabulary.decode
        shown, both = decode(self._shown), decode(self._shown + self._held)
        return both[len(shown) :] if both.startswith(shown) else decode(self._held)
