"""An answer's text as a client gets it: whole characters, and nothing from a stop string on."""

from collections.abc import Sequence

from streamscope.llama.text.text_stream import TextStream


class AnswerText:
    """Text that was sent cannot be taken back. So whatever may be the start of a stop string is held."""

    def __init__(self, stream: TextStream, stops: Sequence[str] = ()) -> None:
        self._stream, self._stops, self._held = stream, stops, ""
        self.has_stopped = False

    def push(self, token: int | None, *, is_last: bool) -> str:
        """The text that can be sent now. None stands for a token that adds none, such as a stop id."""
        text = self._held + ("" if token is None else self._stream.push(token))
        text += self._stream.finish() if is_last else ""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
