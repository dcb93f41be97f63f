"""The text so far, and what else the newest token might have been."""

from streamscope.visualizer.ink import Line, Picture, bar, fit, spread
from streamscope.visualizer.playback import Playback
from streamscope.visualizer.wrapping import wrapped

_ENDINGS = {
    "eos": "the model ended its answer",
    "length": "reached --max-tokens",
    "context": "the context is full",
}


def draw_text(playback: Playback, width: int, height: int) -> Picture:
    recording = playback.recording
    if recording.info is None:
        return Picture(title="Text")
    made = recording.n_tokens_at(playback.time)
    pieces = [token.text for token in recording.tokens[max(0, made - width * height) : made]]
    answer: Line = [("".join(pieces[:-1]), "plain"), ("".join(pieces[-1:]), "brand")]
    ending = _ENDINGS[recording.stopped.reason] if recording.stopped and playback.is_at_end else ""
    if not ending:
        answer.append(("▌", "dim"))
    prompt = wrapped([("> " + recording.info.prompt.strip()[-width * height :], "dim")], width)
    return Picture((prompt + wrapped(answer, width))[-height:], "Text", ending)


def draw_candidates(playback: Playback, width: int, height: int) -> Picture:
    made = playback.recording.n_tokens_at(playback.time)
    if not made:
        return Picture(title="Candidates")
    lines = []
    for rank, (spelling, probability) in enumerate(playback.recording.tokens[made - 1].candidates[:height]):
        visible = spelling.replace("\n", "\\n").replace("\t", "\\t").replace(" ", "·")
        figure: Line = [
            (bar(probability, width - 18), "faint" if rank else "product"),
            (f"{probability:4.0%}", "dim"),
        ]
        lines.append(spread([(fit(visible, 13), "plain" if rank else "strong")], figure, width))
    return Picture(lines, f"Token {made}")
