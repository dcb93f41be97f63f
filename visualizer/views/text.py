"""The conversation so far, and what else the newest token might have been."""

from streamscope.analysis.steps import step, step_number_at
from streamscope.common.switches import flags
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Token
from streamscope.visualizer.drawing.lines import Line, Style, bar, fit, spread
from streamscope.visualizer.drawing.picture import Picture, Zone, boxed
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views import guesses

_ENDINGS = {
    "eos": "the model ended its answer",
    "length": "reached --max-tokens",
    "context": "the context is full",
    "stopped": "stopped",
}


def draw_text(scene: Scene, width: int, height: int, footer: Line | None = None) -> Picture:
    recording, time = scene.recording, scene.playback.time
    counts = [each.count_at(time) for each in (recording.tokens, recording.questions, recording.guesses)]
    key = (recording.first_step, *counts, width, height)
    lines = scene.remember("text", key, lambda: conversation(recording, time, width - 4, height - 2))
    stop = recording.stops.latest()
    ending = _ENDINGS[stop.reason] if stop and scene.is_done and stop.time >= time else ""
    return boxed(lines, width, height, "Text", ending, footer, [opens_the_text(width, height)])


def opens_the_text(width: int, height: int) -> Zone:
    return Zone(0, 0, width - 4, height - 2, "app.page('text')", wheel="app.leaf({by})")


def conversation(
    recording: Recording, time: int, width: int, height: int, *, has_whole_questions: bool = False
) -> list[Line]:
    """Built from the newest token back, and only as far as can be seen."""
    room, made = width * height, recording.tokens.count_at(time)
    questions = recording.questions[: recording.questions.count_at(time)]
    newest, tokens = recording.tokens.latest(time), recording.tokens[max(0, made - room) : made]
    pieces: Line = [*guesses.after_the_text(recording, time)[::-1], ("▌", "dim")]
    for token in [*reversed(tokens), None]:
        while questions and (token is None or questions[-1].time > token.time) and room > 0:
            note = _switches_of(recording, questions[-1].time) if has_whole_questions else ""
            question, longest = questions.pop().text.strip(), (width - 12) * max(1, height // 2) + 8
            longest = len(question) if has_whole_questions else longest
            ellipsis = "…" if len(question) > longest else ""
            pieces += [(f"{note}\n", "wait"), (f"\n> {question[:longest]}{ellipsis}", "dim")]
            room -= width
        if token is None or room <= 0:
            break
        style = "brand bold" if token is newest else "plain"
        pieces.append((token.text[-room:], token_style(recording, token, style)))
        room -= len(token.text) + width // 2 * token.text.count("\n") or 1
    lines = wrapped(pieces[::-1], width)
    return [line for i, line in enumerate(lines) if line or (i and height > 3)][-height:]


def _switches_of(recording: Recording, asked: int) -> str:
    """After a flip the same prompt is there twice, and only these tell its answers apart."""
    first = recording.tokens[(n := recording.tokens.count_at(asked)) : n + 1]
    switched = recording.switches.latest(first[0].time if first else asked)
    return (
        f"  {flags(switched.switches, recording.info.device)}".rstrip() if switched and recording.info else ""
    )


def token_style(recording: Recording, token: Token, usual: Style) -> Style:
    if guesses.was_guessed(recording, token):
        return "good underline"
    read = recording.reads.latest(token.time)
    return "error underline" if read and read.freshness != "fresh" else usual


def draw_candidates(scene: Scene, width: int, height: int) -> Picture:
    recording, time = scene.recording, scene.playback.time
    if (moment := scene.playback.moment) and (
        moment.step.guessed or moment.step.switches.get("draft", "none") != "none"
    ):
        return guesses.draw(moment, width, height)
    if not (token := recording.tokens.latest(time)):
        return boxed([], width, height, "Candidates")
    lines = []
    for rank, (spelling, probability) in enumerate(token.candidates):
        figure: Line = [
            (bar(probability, width - 22), "depth" if rank else "brand"),
            (f"{min(1, probability):4.0%}", "dim"),
        ]
        name = fit(spelling.replace(" ", "·"), 13)
        lines.append(spread([(name, "plain" if rank else "strong")], figure, width - 4))
    if not lines:
        why = (
            "This step chose no token that was seen."
            if token.id is None
            else f"The loop chose id {token.id} by itself."
        )
        its_step = step(recording, step_number_at(recording, token.time))
        if its_step.samples_on_device and token.id is not None:
            why = f"Only its id, {token.id}, came to the host."
        elif not its_step.is_timed_by_kernel:
            why = "Candidates are kept only for tokens that are timed by kernel."
        lines = wrapped([(why, "dim")], width - 4)
    number = recording.first_step + recording.steps.count_at(token.time)
    read = recording.reads.latest(token.time)
    note: Line = [(read.freshness, "error bold")] if read and read.freshness != "fresh" else []
    return boxed(lines, width, height, f"Token {number}", note)
