"""A server's requests, each as a lane with a cell for every step, and what is in this step's batch."""

from collections import Counter

from streamscope.analysis.moment import Moment
from streamscope.analysis.requests import serving_figures
from streamscope.analysis.steps import Step, step, step_number_at, step_numbers
from streamscope.common.units import counted, duration
from streamscope.tracing.recording import Recording
from streamscope.tracing.requests import ENDINGS, RequestLog, letter_of
from streamscope.visualizer.drawing.lines import Line, Style, first_that_fits, merged, spread
from streamscope.visualizer.drawing.picture import Picture, boxed, picture
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.scene import Scene
from streamscope.visualizer.views.text import opens_the_text

# A state's name, its mark in a lane, and its colour.
_LOOKS: dict[str, tuple[str, str, Style]] = {
    "waiting": ("waiting", "·", "wait"),
    "prompt": ("prompt", "█", "work"),
    "decoding": ("decoding", "━", "good"),
    "preempted": ("preempted", "×", "error"),
    "length": ("done", " ", "dim"),
    "stop": ("done", " ", "dim"),
    "cancelled": ("cancelled", " ", "dim"),
    "error": ("failed", " ", "error"),
}
_STEPS_AVERAGED, _STEPS_WORTH_SAYING = 16, 8
_NOT_SAVED = "(a client's text is not saved)"


def style_of(log: RequestLog | None, time: int) -> Style:
    return _LOOKS[log.state_at(time)][2] if log else "dim"


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    recording, time, inside = scene.recording, moment.time, width - 4
    n_cells = max(8, min(60, (inside - 12) * 2 // 5))
    first = max(recording.first_step, moment.step.number - n_cells + 1)
    times = [min(time, _when_scheduled(step(recording, n))) for n in range(first, moment.step.number + 1)]
    logs = recording.requests.between(times[0], time)
    lines = [_lane(log, time, times, n_cells, inside) for log in _most_worth_seeing(logs, time, height - 2)]
    if not lines and scene.address:
        lines = wrapped([(f"Clients can use {scene.address}", "plain")], inside)
    n_in = Counter(log.state_at(time) for log in logs)
    n_running, n_waiting = n_in["prompt"] + n_in["decoding"], n_in["waiting"] + n_in["preempted"]
    title = f"Requests: {n_running} running" + (f", {n_waiting} waiting" if n_waiting else "")
    n_behind = step_numbers(recording).stop - 1 - moment.step.number
    is_behind = scene.is_live and n_behind > _STEPS_WORTH_SAYING
    notes = [f"{len(logs) - len(lines)} not shown"] if len(logs) > len(lines) else []
    notes += [f"{n_behind:,} steps behind: press end"] if is_behind and width > 90 else []
    footer = scene.remember(
        "served", (recording.tokens.count_at(time), width), lambda: _figures(moment, width - 6)
    )
    return boxed(lines, width, height, title, " · ".join(notes), footer, [opens_the_text(width, height)])


def _when_scheduled(of: Step) -> int:
    its_pass = of.recording.passes.first_between(of.begin, of.end)
    return its_pass.time if its_pass else max(of.begin, of.end - 1)


def _most_worth_seeing(logs: list[RequestLog], time: int, n_rows: int) -> list[RequestLog]:
    """In the order of arrival. The newest that run come first, and a third of the rows is for the rest."""

    def among(*states: str) -> list[RequestLog]:
        return [log for log in logs if log.state_at(time) in states]

    running, waiting = among("prompt", "decoding")[::-1], among("preempted") + among("waiting")
    ended = sorted(among(*ENDINGS), key=lambda log: -log.end)
    chosen = [*waiting[: n_rows // 3], *running, *waiting[n_rows // 3 :], *ended][:n_rows]
    return [log for log in logs if log in chosen]


def cells_of(log: RequestLog, times: list[int]) -> Line:
    looks = (_LOOKS[log.state_at(time) if time >= log.arrived.since else "stop"] for time in times)
    return merged((mark, style) for _, mark, style in looks)


def _lane(log: RequestLog, time: int, times: list[int], n_cells: int, width: int) -> Line:
    name, _, style = _LOOKS[log.state_at(time)]
    room, answer = width - n_cells - 13, " ".join(log.text_at(time).split())
    question = " ".join(log.arrived.text[-400:].split()) or (_NOT_SAVED if log.arrived.is_private else "")
    text: Line = [(question, "dim")]
    if answer:  # its end is what grows
        shown = answer if len(answer) <= room else "…" + answer[1 - room :]
        before = f"{question} " if len(question) + len(shown) < room else ""
        text = [(before, "dim"), (shown, "dim" if time >= log.end else "plain")]
    lane = [*cells_of(log, times), (" " * (n_cells - len(times) + 1), "plain")]
    return [(log.letter, f"{style} bar bold"), (f" {name:<10}", style), *lane, *text]


def _figures(moment: Moment, width: int) -> Line:
    """Over the last steps that had requests."""
    recording = moment.recording
    if not (token := recording.tokens.latest(moment.time)):
        return []
    first = max(recording.first_step, step_number_at(recording, token.time) - _STEPS_AVERAGED)
    served = serving_figures(recording, step(recording, first).begin, token.time)

    def with_names(*names: str) -> Line:
        times = (served.first_token_ns, served.between_tokens_ns)
        line: Line = [(f"{served.tok_s:,.0f}", "strong"), (" tok/s", "dim")]
        for name, time in zip(names, times, strict=True):
            line += [] if time is None else [(f"  {name} ", "dim"), (duration(time), "strong")]
        return line

    long = with_names("time to the first token", "between tokens")
    return first_that_fits(width, long, with_names("first token", "between"), with_names("first", "next"))


def draw_batch(moment: Moment, width: int) -> Picture:
    recording, its_pass = (
        moment.recording,
        moment.recording.passes.first_between(moment.step.begin, moment.step.end),
    )
    line: Line = [(f" Step {moment.step.number + 1}'s batch: ", "strong")]
    if not its_pass:
        return picture([[*line, ("empty", "dim")]], width, 1)
    for sequence, _, n_tokens in its_pass.sequences:
        style = style_of(recording.requests.get(sequence), its_pass.time)
        line += [
            (letter_of(sequence) + (f"×{n_tokens}" if n_tokens > 1 else ""), f"{style} bold"),
            (" ", "plain"),
        ]
    return picture([spread(line, [(f"{counted(its_pass.n_tokens, 'token')} ", "dim")], width)], width, 1)


def conversations(recording: Recording, time: int, width: int, height: int) -> list[Line]:
    """Each request's question and answer, from the newest back, and only as far as can be seen."""
    lines: list[Line] = []
    for log in reversed(recording.requests.between(0, time)):
        name, _, style = _LOOKS[log.state_at(time)]
        question = log.arrived.text.strip() or (_NOT_SAVED if log.arrived.is_private else "")
        question = question if len(question) < 4 * width else f"…{question[-4 * width :]}"
        head: Line = [(log.letter, f"{style} bar bold"), (f" {name} ", style), (f"> {question}\n", "dim")]
        lines[:0] = [*wrapped([*head, (log.text_at(time), "plain")], width), []]
        if len(lines) > height:
            break
    return lines[-height - 1 : -1]
