"""Two runs on one time scale, with their texts, their figures and the switches that differ."""

from collections.abc import Hashable
from functools import partial

from streamscope.analysis.moment import Moment
from streamscope.analysis.runs import Run, run_of, runs
from streamscope.analysis.steady import Steady, only, steady_of
from streamscope.analysis.steps import Step, step, step_numbers
from streamscope.common.switches import Switches, flag
from streamscope.visualizer.drawing.lines import Line, Style, fit_path
from streamscope.visualizer.drawing.picture import Picture, Zone, as_predicted, beside, boxed, stacked
from streamscope.visualizer.drawing.wrapping import first_lines, wrapped
from streamscope.visualizer.other_cards import same_step
from streamscope.visualizer.scene import HIDDEN, Scene
from streamscope.visualizer.views import figures, timeline, two_servers
from streamscope.visualizer.views.axis import Axis, cut_at
from streamscope.visualizer.views.text import token_style

_NARROWEST_FIGURES = 40  # with whole names
TOKENS_ACROSS = 2
_LEARNERS = "your kernel"
_HOW_LIVE = "There is only one run so far. Press s and flip a switch: this page then compares the two."
_HOW = "This recording holds only one run. To compare two files: streamscope replay FILE FILE"


def sides(scene: Scene) -> tuple[Scene, Scene]:
    """Those of A and B. A prediction with no second file or setting is compared with what was measured."""
    is_alone = not scene.other and len(scene.recording.switches) < 2
    if scene.measured and (is_alone or scene.against_measured):
        return scene.measured, scene
    return scene, scene.other or scene


def pair(scene: Scene) -> tuple[Run, Run] | None:
    """The run at the playhead, and that of the other file, or else its neighbour in this one."""
    if not (moment := scene.playback.moment):
        return None
    ours = loop_at(moment.step)
    if (first := sides(scene)[0]) is not scene:
        return loop_at(same_step(first, moment.step)), ours
    if scene.other:
        return (ours, loop_at(theirs.step)) if (theirs := scene.other.playback.moment) else None
    every = [run for run in runs(scene.recording) if not run[0].is_partial]
    if scene.recording.is_server and len(scene.recording.switches) > 1:
        return _across_a_switch(every, max(2, scene.recording.switches.count_at(moment.time)))
    if is_of_two_steps(scene):
        numbers = ours.numbers if len(ours.numbers) > 1 else step_numbers(scene.recording)
        # From the set-up, go to the first two steps after the cold one.
        second = min(numbers[-1], numbers.start + 2) if moment.step.is_partial else moment.step.number
        second = max(numbers.start + 1, second)
        return (_only(scene, second - 1), _only(scene, second)) if len(numbers) > 1 else None
    if len(every) < 2:
        return None
    i = max(1, every.index(ours))
    return every[i - 1], every[i]


def _across_a_switch(every: list[Run], n_switches: int) -> tuple[Run, Run] | None:
    """A server has many runs with one set of switches. On each side, this takes the one with most tokens."""

    def largest(n: int) -> Run | None:
        its = (run for run in reversed(every) if run.recording.switches.count_at(run[0].begin) == n)
        return max(its, key=lambda run: len(run.tokens), default=None)

    before, after = largest(n_switches - 1), largest(n_switches)
    return (before, after) if before and after else None


def loop_at(at: Step) -> Run:
    """Set-up is not worth comparing, and neither is a server's rest."""
    turns = [run for run in runs(at.recording) if not run[0].is_partial]
    begun = [run for run in turns if run.numbers.start <= at.number]
    return [*begun[-1:], *turns, run_of(at)][0]


def is_of_two_steps(scene: Scene) -> bool:
    """A program with no switches has one run, so it compares the step at the playhead with the one before."""
    return not (scene.other or scene.measured or scene.recording.switches)


def _only(scene: Scene, number: int) -> Run:
    return Run(scene.recording, range(number, number + 1))


def compared_step(scene: Scene, both: tuple[Run, Run]) -> int:
    """How far into each run the timelines start. At first, at the prompts if those took longest."""
    if scene.compared_step is not None:
        return max(0, min(scene.compared_step, min(len(run.numbers) for run in both) - 1))
    is_mostly_prompt = all(
        run[0].n_prompt_tokens and run.after_prompt.duration < run.duration / 3 for run in both
    )
    return 0 if is_mostly_prompt else max(0, min(4, *(len(run.numbers) - 1 - TOKENS_ACROSS for run in both)))


def draw(scene: Scene, moment: Moment, width: int, height: int) -> Picture:
    if scene.awaited or scene.notice:  # two earlier runs here would be taken for the effect of the switch
        return boxed(
            wrapped([(scene.notice or f"{scene.awaited}...", "brand bold")], width - 4),
            width,
            height,
            "Compare",
        )
    if not (both := pair(scene)):
        how = _HOW_LIVE if scene.is_live else _HOW
        if scene.address:
            how = (
                "Press d to send demo traffic, and then s to flip a switch. This page compares the two runs."
            )
        elif is_of_two_steps(scene):
            how = _HOW.replace("one run", "one step")
        return boxed(wrapped([(how, "plain")], width - 4), width, height, "Compare")
    offset = compared_step(scene, both)
    key = (offset, scene.compared_zoom, width, height, *map(_extent, both))
    return scene.remember("compare", key, lambda: _draw(scene, both, offset, width, height))


def _extent(run: Run) -> Hashable:
    """It changes whenever the run does, or the device gets further with the run's last step."""
    return run.recording, run.numbers, run[-1].end, max((op.end for op in run[-1].ops), default=0)


def _judged(run: Run, offset: int) -> Steady:
    """Its steady steps, or its prompt if that is in view."""
    if (shown := run[offset]).n_prompt_tokens and not run.recording.is_server:
        return only(shown)
    return steady_of([step(run.recording, number) for number in run.numbers])


def _deepest(both: list[Steady]) -> int:
    return max(each.total.max_depth for each in both)


def draw_timelines(scene: Scene, both: tuple[Run, Run], width: int, height: int) -> Picture:
    """The page's upper part by itself."""
    offset = compared_step(scene, both)
    return _timelines(scene, both, offset, _deepest([_judged(run, offset) for run in both]), width, height)


def _timelines(
    scene: Scene, both: tuple[Run, Run], offset: int, deepest: int, width: int, height: int
) -> Picture:
    is_prompt = any(run[offset].n_prompt_tokens for run in both)
    last = offset if is_prompt else offset + TOKENS_ACROSS - 1
    span = max(run[last].end - run[offset].begin for run in both)
    span = max(1000, round(span / scene.compared_zoom))
    names = [side.name if scene.other else "" for side in sides(scene)]
    parts = []
    for i, letter in enumerate("AB"):
        title = _title(letter, names[i], both[i], both[1 - i], width // 3)
        part = _timeline(title, both, i, offset, span, deepest, width, (height + 1 - i) // 2)
        parts.append(as_predicted(part) if both[i].recording.predicted_for else part)
    return stacked(*parts)


def _draw(scene: Scene, both: tuple[Run, Run], offset: int, width: int, height: int) -> Picture:
    is_prompt = any(run[offset].n_prompt_tokens for run in both)
    judged = [
        scene.remember(f"compared {letter}", (_extent(run), is_prompt), partial(_judged, run, offset))
        for letter, run in zip("AB", both, strict=True)
    ]
    if all(run.recording.is_server for run in both):
        lanes = max(6, min(9, height // 4))
        timelines = _timelines(scene, both, offset, 0, width, 2 * lanes)
        return stacked(timelines, two_servers.draw(both, width, height - 2 * lanes))
    is_upright = width < 2 * _NARROWEST_FIGURES and height >= 32  # as on a phone
    lanes = 7 if is_upright else max(6, min(16, (height - 10) // 2 - height // 12))
    timelines, rest = _timelines(scene, both, offset, _deepest(judged), width, 2 * lanes), height - 2 * lanes
    if scene.hides_verdicts:
        verdicts = [HIDDEN, HIDDEN]
    elif is_of_two_steps(scene):
        verdicts = [scene.verdict_on_only(run[0]) for run in both]
    else:
        verdicts = [side.verdict_on(run[offset]) for side, run in zip(sides(scene), both, strict=True)]
    if is_upright:
        return stacked(
            timelines, figures.draw(judged, width, 10), _outcomes(both, verdicts, width, rest - 10)
        )
    half = max(_NARROWEST_FIGURES, min(76, width // 2))
    return stacked(
        timelines, beside(figures.draw(judged, half, rest), _outcomes(both, verdicts, width - half, rest))
    )


def _outcomes(both: tuple[Run, Run], verdicts: list[str], width: int, height: int) -> Picture:
    """Each run's text and verdict. Where both do not fit, texts that are the same give way."""
    has_text = all(any(token.text for token in run.tokens) for run in both)
    has_room = max(len(wrapped([(said, "dim")], width - 4)) for said in verdicts) + 3 <= height // 2
    if has_text and (has_room or _fork(*both) is not None):
        return stacked(
            *(_text("AB"[i], both[i], both[1 - i], verdicts[i], width, (height + i) // 2) for i in (0, 1))
        )
    a, b = (
        wrapped([(f"{x}: ", "brand bold"), (said, "plain")], width - 4)
        for x, said in zip("AB", verdicts, strict=True)
    )
    a = first_lines(a, max(height // 2 - 1, height - 2 - len(b)), width - 4)  # each has at least half
    note = "the same text" if has_text and _are_comparable(*both) else ""
    return boxed(first_lines(a + b, height - 2, width - 4), width, height, "Verdicts", note)


def _are_comparable(run: Run, other: Run) -> bool:
    return 0 < run[0].position == other[0].position


def _fork(run: Run, other: Run) -> int | None:
    """The first token in which they differ."""
    pairs = enumerate(zip(run.tokens, other.tokens, strict=False))
    differing = (i for i, (ours, theirs) in pairs if ours.id != theirs.id)
    return next(differing, None) if _are_comparable(run, other) else None


def _setting(run: Run, *, with_switches: bool) -> list[str]:
    """All that could make it differ from another."""
    recording = run.recording
    # A recording that was made before a switch existed ran with its default.
    switches = ({} if recording.is_server else vars(Switches())) | run[0].switches if with_switches else {}
    setting = [flag(name, value) for name, value in switches.items()]
    if (switched := recording.switches.latest(run[0].begin)) and not recording.predicted_for:
        setting.append(switched.device)
    if any(op.info.is_learners for each in run.numbers[:2] for op in step(recording, each).ops):
        setting.append(_LEARNERS)
    if info := recording.info:
        setting += filter(None, [info.model, info.dtype, "" if info.predicted_for else info.machine])
    if not recording.switches and len(run.numbers) == 1 < len(recording.steps):
        setting.append(run[0].name or f"step {run[0].number + 1}")
    return setting


def _title(letter: str, name: str, run: Run, other: Run, longest_name: int) -> Line:
    """The file, and how its run differs from the other."""
    title: Line = [(f" {letter} ", "brand bar bold")]
    if card := run.recording.predicted_for:
        title.append((f" PREDICTED for {card:.20} ", "predicted bar bold"))
    if name:
        title.append((f" {fit_path(name, longest_name)} ", "strong"))
    are_known = bool(run[0].switches and other[0].switches)
    ours, theirs = (_setting(each, with_switches=are_known) for each in (run, other))
    if differing := [each for each in ours if each not in theirs and each != name]:
        title.append((" " + "  ".join(differing) + " ", "wait bold"))
    elif _LEARNERS in theirs and _LEARNERS not in ours:
        title.append((" the project's kernels ", "dim"))
    elif are_known:
        title.append((" the same switches ", "dim"))
    if run.recording.passes and not run[0].switches:
        title.append((" its switches were not recorded ", "dim"))
    text, style = title.pop()
    return [*title, (text if len(title) == 0 else text.rstrip(), style)]


def _timeline(
    title: Line, both: tuple[Run, Run], i: int, offset: int, span: int, deepest: int, width: int, height: int
) -> Picture:
    run, labels = both[i], timeline.label_width(*(each.recording for each in both))
    begin = run[offset].begin
    axis = Axis(begin, begin + span, width - 4 - labels)
    n_own = axis.column(run[-1].end) + 1  # what follows belongs to another run
    *rows, (_, ticks) = timeline.rows_of(run.recording, axis, height - 2, deepest)
    lines = [
        *(timeline.lane(label, labels, cut_at(cells, n_own)) for label, cells in rows),
        timeline.lane("", labels, ticks),
    ]
    zone = Zone(0, 0, width - 4, height - 2, wheel="app.vertical({by})")
    return boxed(
        lines, width, height, title, f"from {run.recording.step_word} {run[offset].number + 1}", zones=[zone]
    )


def _text(letter: str, run: Run, other: Run, said: str, width: int, height: int) -> Picture:
    tokens, fork = run.tokens, _fork(run, other)
    same = "the same" if len(tokens) == len(other.tokens) else "the same so far"
    note = same if fork is None else f"differs from token {fork + 1}"
    first = 0
    if fork is not None and fork > width * (height - 2) // 8:  # or it would be out of sight
        first = max(0, fork - width // 8)
    line: Line = []
    for i, token in enumerate(tokens[first : first + width * height // 3], first):
        style: Style = "plain" if fork is None or i < fork else "wait"
        line.append((token.text.replace("\n", "\\n"), token_style(run.recording, token, style)))
    lines, conclusion = wrapped(line, width - 4), wrapped([(said, "dim")], width - 4)
    if height - 2 >= len(conclusion) + 1:
        lines = [*(lines + [[]] * height)[: height - 2 - len(conclusion)], *conclusion]
    return boxed(lines, width, height, f"Text of {letter}", note if _are_comparable(run, other) else "")
