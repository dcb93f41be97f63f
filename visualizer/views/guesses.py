"""A draft's guesses: first as questions, and after the model's pass as kept or wrong."""

from streamscope.analysis.guesses import speculation
from streamscope.analysis.moment import Moment
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Guessed, Token
from streamscope.visualizer.drawing.lines import Line
from streamscope.visualizer.drawing.picture import Picture, boxed
from streamscope.visualizer.drawing.wrapping import wrapped

_STEPS_AVERAGED = 64


def _n_tokens_since(recording: Recording, guessed: Guessed, time: int) -> int:
    return recording.tokens.count_at(time) - recording.tokens.count_at(guessed.time)


def was_guessed(recording: Recording, token: Token) -> bool:
    guessed = recording.guesses.latest(token.time)
    return guessed is not None and _n_tokens_since(recording, guessed, token.time) <= guessed.n_kept


def after_the_text(recording: Recording, time: int) -> Line:
    """The newest guesses that are not part of the text: not yet, or never."""
    if not (guessed := recording.guesses.latest(time)):
        return []
    if not (n_tokens := _n_tokens_since(recording, guessed, time)):
        return [("".join(guessed.texts).replace("\n", "\\n") + "?", "wait bold")]
    wrong = "".join(guessed.texts[guessed.n_kept :]).replace("\n", "\\n")
    return [(f" ✗{wrong}", "error")] if wrong and n_tokens == guessed.n_kept + 1 else []


def draw(moment: Moment, width: int, height: int) -> Picture:
    recording, time = moment.recording, moment.time
    line: Line = [("None in this step.", "dim")]
    if guessed := recording.guesses.latest(time):
        n_tokens = _n_tokens_since(recording, guessed, time)
        line = [] if n_tokens <= guessed.n_kept + 1 else line
        for i, text in enumerate([] if line else guessed.texts):
            mark, style = (
                ("?", "wait") if not n_tokens else ("✓", "good") if i < guessed.n_kept else ("✗", "error")
            )
            line.append((mark + text.replace(" ", "·").replace("\n", "\\n").removeprefix("·") + " ", style))
    since = recording.steps[max(0, recording.steps.count_at(time) - _STEPS_AVERAGED)].time
    so_far, footer = speculation(recording, since, time), Line()
    if so_far and so_far.guessed:
        footer = [(f"{so_far.tokens_per_pass:.1f}", "strong"), (" tokens a pass", "dim")]
        footer += [(f", {so_far.acceptance:.0%} kept", "dim")] if width >= 34 else []
    return boxed(wrapped(line, width - 4), width, height, "Guesses", footer=footer)
