"""Cuts someone's own program into steps: the turns of its loop, with the set-up before and after them.

The program's marks come first, then its optimizer, and then the period of its launches. Waits and copies
have no say, so a program keeps its steps when a wait is taken out. Only then can the two be compared.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise, takewhile
from operator import attrgetter
from statistics import median_low
from typing import NamedTuple

from streamscope.analysis.period import ENOUGH_TURNS, LEAST_SHARE, Kind, find_anchors, turns_around
from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import StepBegan
from streamscope.tracing.track import NEVER

_OPTIMIZER_STEP = "Optimizer.step#"
_MARKS_OF_TORCH = ("Optimizer.", "enumerate(DataLoader)")
_MOST_OPTIMIZERS = 3
_LEAST_SHARE_OF_WORK = 1 / 20
_PAUSE_NS = 1_000_000  # with no marks, a longer one at either end is set-up, even if it uses no device
_BLOCK = re.compile(r"( *)(if|elif|else|for|while|def|class|with|try)\b")


class Turn(NamedTuple):
    begin: int
    end: int
    name: str = ""


def find_steps(recording: Recording) -> None:
    """Replaces those that the recording has. Our own loops say when each step begins, so theirs stay."""
    if recording.kind == "model" or not recording.steps:
        return
    origin = recording.steps[0].time
    calls = [span for thread in recording.threads for span in (*thread.launches, *thread.waits)]
    calls.sort(key=attrgetter("begin"))
    times = [span.begin for span in calls]
    first = max(origin, min([*times[:1], *(time for t in recording.tracks for time in t.starts[:1])] or [0]))
    last = times[-1] if times else first

    launches = {time: kind for time, kind in _launches(recording, calls).items() if time >= origin}
    marks = [span for span in recording.host.marks if span.begin >= origin]
    turns = _marked_turns(marks, list(launches)) or _unmarked_turns(recording, launches, marks, calls)
    turns = turns or _only_mark(marks, list(launches)) or [Turn(first, NEVER)]
    pause = NEVER if turns[0].name else _PAUSE_NS
    has_before = first < turns[0].begin or turns[0].begin - origin > pause
    has_after = last >= turns[-1].end or recording.horizon - turns[-1].end > pause
    steps = [StepBegan(max(origin, turn.begin), name=turn.name) for turn in turns]
    if has_before and origin < turns[0].begin:
        steps.insert(0, StepBegan(origin, name="before the first step", is_partial=True))
    if has_after:
        steps.append(StepBegan(turns[-1].end, name="after the last step", is_partial=True))
    if steps != recording.steps:
        recording.steps[:] = steps
        recording.version += 1


def _launches(recording: Recording, calls: list[Span]) -> dict[int, Kind]:
    """The launches of kernels, by their time and in order. A graph is one. Of several GPUs, one counts."""
    sizes = Counter[str]()
    for track in recording.tracks:
        sizes[track.device] += len(track.ops)
    begins, found = [span.begin for span in calls], dict[int, Kind]()
    is_occasional = cache(partial(_is_occasional, recording))

    @cache
    def kind_of(index: int, line: str, library: str) -> Kind | None:
        info = recording.table[index]
        counts = info.kind in ("kernel", "graph") and not is_occasional(line)
        return Kind(f"{info.title} {info.operator}", info.family, line + library) if counts else None

    for track in recording.tracks:
        if track.device == max(sizes, key=sizes.__getitem__):
            for number, (index, time) in enumerate(zip(track.ops, track.enqueued, strict=True), track.first):
                if (began := track.launch_times.get(number, time)) is not None and calls:
                    call = calls[max(0, bisect_right(begins, began) - 1)]
                    if kind := kind_of(index, call.source, call.library):
                        found.setdefault(began, kind)
    return dict(sorted(found.items()))


def _is_occasional(recording: Recording, place: str) -> bool:
    """Whether a script's line is under a condition on the turn's number, such as `if step % 10 == 0`."""
    name, _, number = place.rpartition(":")
    if not number.isdecimal():
        return False
    lines, indent = recording.lines_of(name), NEVER
    for n in sorted((n for n in lines if n <= int(number)), reverse=True):
        line = lines[n].expandtabs()
        if (block := _BLOCK.match(line)) and len(block[1]) < indent:
            if block[2] in ("for", "while", "def"):
                return False
            if block[2] == "if" and "%" in line.partition(":")[0]:
                return True
        if block or n == int(number):
            indent = min(indent, len(line) - len(line.lstrip()))
    return False


def _count(times: Sequence[int], begin: int, end: int) -> int:
    return bisect_left(times, end) - bisect_left(times, begin)


# With marks


def _marked_turns(marks: list[Span], launches: list[int]) -> list[Turn]:
    """The profiler's steps. Or else the outermost ranges that repeat, and together hold the loop's work."""
    if steps := [Turn(each.begin, each.end, each.name) for each in marks if each.kind == "step"]:
        # The profiler can list one step twice.
        return [turn for before, turn in pairwise([Turn(0, 0), *steps]) if turn.name != before.name]
    found = []
    for ranges in _levels(marks, launches):
        # In forward, backward, forward, backward, a turn begins wherever the first name comes again.
        # Names that come only once are numbered, as in "step 7".
        names = Counter(each.name for each in ranges)
        stems = [each.name if names[each.name] > 1 else re.sub(r"\d+", "", each.name) for each in ranges]
        counts = Counter(stems)
        first = next((stem for stem in stems if counts[stem] > max(1, max(counts.values()) / 2)), None)
        again = [each for each, stem in zip(ranges, stems, strict=True) if stem == first]
        if again:
            inside = [each for each, stem in zip(ranges, stems, strict=True) if counts[stem] > 1]
            n_marked = sum(_count(launches, each.begin, each.end) for each in inside)
            n_in_loop = _count(launches, again[0].begin, inside[-1].end)
            if 2 * n_marked > n_in_loop >= LEAST_SHARE * len(launches):
                found.append([*again[:-1], again[-1]._replace(end=inside[-1].end)])
    return next((turns for turns in found if len(turns) >= ENOUGH_TURNS), found[0] if found else [])


def _levels(marks: list[Span], launches: list[int]) -> list[list[Turn]]:
    """The program's own ranges that hold a launch, from the outermost to the innermost."""
    levels = defaultdict(list)
    for each in marks:
        if _count(launches, each.begin, each.end) and not each.name.startswith(_MARKS_OF_TORCH):
            depth = sum(outer.kind == "annotation" for outer in each.stack)
            levels[depth].append(Turn(each.begin, each.end, each.name))
    return [levels[depth] for depth in sorted(levels)]


def _only_mark(marks: list[Span], launches: list[int]) -> list[Turn]:
    """With no loop, a range around most of the work is the one step."""
    ranges = (each for level in _levels(marks, launches) for each in level)
    return [each for each in ranges if 2 * _count(launches, each.begin, each.end) > len(launches)][:1]


# With none


def _unmarked_turns(
    recording: Recording, launches: dict[int, Kind], marks: list[Span], calls: list[Span]
) -> list[Turn]:
    times, kinds = list(launches), list(launches.values())
    anchors = _optimizer_steps(marks, times) or find_anchors(kinds)
    if not anchors:
        return []
    *firsts, end = turns_around(kinds, anchors, has_ended=bool(recording.stops))
    n_inside = sum(_count(track.enqueued, times[firsts[0]], times[end - 1] + 1) for track in recording.tracks)
    n_kernels = sum(
        recording.table[index].kind == "kernel" for each in recording.tracks for index in each.ops
    )
    if n_inside < _LEAST_SHARE_OF_WORK * n_kernels:
        return []  # as when a few small kernels repeat, and one graph does all the work

    # A turn begins with the copies of its input. Before the first turn there are also those of the model.
    uploads = sorted(
        time
        for track in recording.tracks
        for index, time in zip(track.ops, track.enqueued, strict=True)
        if recording.table[index].kind == "upload"
    )
    n_inputs = median_low(_count(uploads, times[i - 1], times[i]) for i in firsts[1:])
    begins = []
    for i in firsts:
        n_uploads = min(n_inputs, _count(uploads, times[i - 1] if i else 0, times[i]))
        time = uploads[bisect_left(uploads, times[i]) - n_uploads] if n_uploads else times[i]
        begins.append(_begin_of_call(recording, time, times[i - 1] + 1 if i else 0))

    # The last turn ends as the one before it did, perhaps with a copy and a wait.
    def calls_after(launch: int, until: int) -> list[Span]:
        key = attrgetter("begin")
        return calls[max(0, bisect_right(calls, launch, key=key) - 1) : bisect_left(calls, until, key=key)]

    usual = calls_after(times[firsts[-1] - 1], begins[-1])
    pairs = zip(calls_after(times[end - 1], min(times[end : end + 1], default=NEVER)), usual, strict=False)
    alike = takewhile(lambda pair: (pair[0].name, pair[0].source) == (pair[1].name, pair[1].source), pairs)
    last_end = max([times[end - 1] + 1, *(call.end for call, _ in alike)])
    return [Turn(*each) for each in pairwise([*begins, last_end])]


def _optimizer_steps(marks: list[Span], launches: list[int]) -> list[int]:
    """As indices of launches. A GAN has two optimizers, so there only every second one begins a turn."""
    steps = [each for each in marks if each.name.startswith(_OPTIMIZER_STEP)]
    anchors = sorted({bisect_left(launches, each.begin) for each in steps} - {len(launches)})
    gaps = [later - earlier for earlier, later in pairwise(anchors)]
    for n in range(1, _MOST_OPTIMIZERS + 1):
        if 2 * sum(map(int.__eq__, gaps, gaps[n:])) > len(gaps) - n > 0:
            return anchors[::n]
    return anchors if gaps else []


def _begin_of_call(recording: Recording, launch: int, earliest: int) -> int:
    """A launch is inside torch's operator, which should not be cut in two."""
    spans = (span for thread in recording.threads for span in during(thread.launches, launch, launch + 1))
    around = (each for span in spans for each in span.stack if each.kind in ("operator", "launch"))
    return min((each.begin for each in around if each.begin >= earliest), default=launch)
