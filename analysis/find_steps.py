"""Cuts someone's own program into steps: the turns of its loop, with the set-up before and after them.

The program's marks come first, then its optimizer, and then the period of its launches. Waits have almost
no say, so a program keeps its steps when a wait is taken out. Only then can the two be compared.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from functools import cache
from itertools import accumulate, pairwise
from operator import attrgetter, eq, sub
from statistics import median_low
from typing import NamedTuple

from streamscope.analysis import period
from streamscope.analysis.period import ENOUGH_TURNS, LEAST_SHARE, Kind
from streamscope.tracing.host_thread import Span, during
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import StepBegan
from streamscope.tracing.track import NEVER

_OPTIMIZER_STEP = "Optimizer.step#"
_MARKS_OF_TORCH = ("Optimizer.", "enumerate(DataLoader)", "DataParallel.", "DistributedDataParallel.")
_MOST_OPTIMIZERS = 3  # in one turn
_MOVES_A_MODEL = "torch/nn/modules/module.py"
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
    program = _Program(recording)
    turns = program.marked_turns() or program.unmarked_turns() or [program.only_turn()]
    origin, pause = program.origin, NEVER if turns[0].name else _PAUSE_NS
    steps = [StepBegan(max(origin, turn.begin), name=turn.name) for turn in turns]
    if max(origin, program.first_use) < turns[0].begin or turns[0].begin - origin > pause:
        steps.insert(0, StepBegan(origin, name="before the first step", is_partial=True))
    if max(program.begins, default=0) >= turns[-1].end or recording.horizon - turns[-1].end > pause:
        steps.append(StepBegan(turns[-1].end, name="after the last step", is_partial=True))
    if steps != recording.steps:
        recording.steps[:] = steps
        recording.version += 1


class _Program:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.origin = recording, recording.steps[0].time
        calls = (span for thread in recording.threads for span in (*thread.launches, *thread.waits))
        # Whether the queue fills is chance, and a script's steps must not depend on that.
        calls = (span for span in calls if span.kind != "queue full" or not span.source)
        self.calls = sorted(calls, key=attrgetter("begin"))
        self.begins = [span.begin for span in self.calls]
        first_starts = [time for track in recording.tracks for time in track.starts[:1]]
        self.first_use = min(self.begins[:1] + first_starts, default=0)
        self.marks = [span for span in recording.host.marks if span.begin >= self.origin]
        self.optimizer_steps = [span.begin for span in self.marks if span.name.startswith(_OPTIMIZER_STEP)]
        # Copies come and go with the waits, so they count only in a program that has nothing else.
        self.launches = self._launches("kernel", "graph") or self._launches("upload", "download", "copy")
        self.times, self.kinds = list(self.launches), list(self.launches.values())
        self._n_kernels_before = [0, *accumulate(kind.n_kernels for kind in self.kinds)]

    def _launches(self, *kinds: str) -> dict[int, Kind]:
        """By their time, and in order. A graph is one launch. Of several GPUs, only the busiest counts."""
        recording, sizes, found = self.recording, Counter[str](), dict[int, Kind]()
        for track in recording.tracks:
            sizes[track.device] += len(track.ops)

        @cache
        def kind_of(index: int, line: str, library: str) -> Kind | None:
            info = recording.table[index]
            name = f"{info.title} {info.operator} {library} {info.weights}"
            loads_weights = library and "kernel" not in kinds  # a library's loop of copies
            return Kind(name, info.family, line) if info.kind in kinds and not loads_weights else None

        for track in (each for each in recording.tracks if each.device == max(sizes, key=sizes.__getitem__)):
            for number, (index, time) in enumerate(zip(track.ops, track.enqueued, strict=True), track.first):
                began = track.launch_times.get(number, time)
                if self.calls and began is not None and began >= self.origin:
                    call = self.calls[max(0, bisect_right(self.begins, began) - 1)]
                    if kind := kind_of(index, call.source, call.library):
                        first = found.get(began)
                        found[began] = first._replace(n_kernels=first.n_kernels + 1) if first else kind
        return dict(sorted(found.items()))

    def _n_launches(self, turn: Turn) -> int:
        return _count(self.times, turn.begin, turn.end)

    def _n_kernels(self, begin: int = 0, end: int = NEVER) -> int:
        """A graph counts for all that is in it."""
        first, last = (self._n_kernels_before[bisect_left(self.times, time)] for time in (begin, end))
        return last - first

    def _end_as_before(self, earlier: list[Turn], end: int) -> int:
        """The last turn ends as one of the others did. `earlier` has their rests, from the same point."""
        ends, first = [end], bisect_left(self.begins, end)
        for rest in earlier:
            usual = self.calls[bisect_left(self.begins, rest.begin) : bisect_left(self.begins, rest.end)]
            expected = ((call.name, call.source) for call in usual)
            for call in self.calls[first : first + len(usual)]:
                if (call.name, call.source) not in expected:  # which skips those that this turn lacks
                    break
                ends.append(call.end)
        return max(ends)

    # With marks

    def marked_turns(self) -> list[Turn]:
        """The profiler's steps. Or else the outermost ranges that repeat, and hold the loop's work."""
        if steps := [Turn(each.begin, each.end, each.name) for each in self.marks if each.kind == "step"]:
            # The profiler can list one step twice.
            return [turn for before, turn in pairwise([Turn(0, 0), *steps]) if turn.name != before.name]
        found = [turns for turns in map(self._repeated, self._levels()) if turns and self._are_steps(turns)]
        return next((turns for turns in found if len(turns) >= ENOUGH_TURNS), found[0] if found else [])

    def _levels(self) -> list[list[Turn]]:
        """The program's own ranges that hold a launch, from the outermost to the innermost."""
        levels = defaultdict(list)
        for mark in self.marks:
            turn = Turn(mark.begin, mark.end, mark.name)
            if self._n_launches(turn) and not mark.name.startswith(_MARKS_OF_TORCH):
                levels[sum(outer.kind == "annotation" for outer in mark.stack)].append(turn)
        return [levels[depth] for depth in sorted(levels)]

    def _repeated(self, ranges: list[Turn]) -> list[Turn]:
        """In forward, backward, forward, backward, a turn begins wherever the first name comes again."""
        names = Counter(each.name for each in ranges)
        # A name that comes only once may be numbered, as "step 7" is.
        stems = {r: r.name if names[r.name] > 1 else re.sub(r"\d+", "", r.name) for r in ranges}
        counts = Counter(stems.values())
        if not (inside := [each for each in ranges if counts[stems[each]] > 1]):
            return []
        first = next(stem for stem in stems.values() if counts[stem] > max(1, max(counts.values()) / 2))
        *turns, last = [each for each in inside if stems[each] == first]
        n_marked = sum(self._n_kernels(each.begin, each.end) for each in inside)
        if (
            not 2 * n_marked
            > self._n_kernels(turns[0].begin, inside[-1].end)
            >= LEAST_SHARE * self._n_kernels()
        ):
            return []
        unmarked = Turn(max(each.end for each in inside if each.begin < last.begin), last.begin)
        return [*turns, last._replace(end=self._end_as_before([unmarked], inside[-1].end))]

    def _are_steps(self, turns: list[Turn]) -> bool:
        """And not epochs, or the layers of a model."""
        anchors = sorted({bisect_left(self.times, turn.begin) for turn in turns})
        is_epoch = len(self.optimizer_steps) > _MOST_OPTIMIZERS * len(turns)
        return not is_epoch and len(anchors) > 1 and not period.are_layers(self.kinds, anchors)

    # With none

    def unmarked_turns(self) -> list[Turn]:
        launches, anchors = self.launches, self._replays_of_training() or self._optimizer_anchors()
        if not (trains := bool(anchors)):
            launches = self._without_occasional(launches)
            anchors = period.find_anchors(list(launches.values()))
            is_short = (
                anchors and median_low(map(sub, anchors[1:], anchors)) < period.FEWEST_LAUNCHES_IN_A_BATCH
            )
            if is_short and self.recording.kind == "script":  # a profile does not show what is under an `if`
                launches, anchors = self._loop_around(launches, anchors)
        if not anchors:
            return []
        times, has_ended = list(launches), bool(self.recording.stops)
        *firsts, end = period.turns_around(
            list(launches.values()), anchors, has_ended=has_ended, trains=trains
        )
        begins = self._begins([Turn(times[i - 1] + 1 if i else 0, times[i]) for i in firsts])
        rests = [Turn(times[i - 1] + 1, begin) for i, begin in zip(firsts[1:], begins[1:], strict=True)]
        last_end = self._end_as_before(rests, times[end - 1] + 1)
        last_launch = [call.end for call in self._around(times[end - 1]) if call.kind == "launch"]
        return [Turn(*each) for each in pairwise([*begins, max([last_end, *last_launch])])]

    def _replays_of_training(self) -> list[int]:
        """If the optimizer's last step was captured, the steps before it were only a warm-up."""
        last = next((each for each in reversed(self.marks) if each.name.startswith(_OPTIMIZER_STEP)), None)
        if not last or _count(self.times, last.begin, last.end):
            return []
        graphs = [
            i
            for i in range(bisect_left(self.times, last.end), len(self.times))
            if self.kinds[i].n_kernels > 1
        ]
        replays = [i for i in graphs if self.kinds[i] == self.kinds[graphs[-1]]]
        return replays if len(replays) > 1 else []

    def _optimizer_anchors(self) -> list[int]:
        """As indices of launches. A GAN has two optimizers, so there only every second one is an anchor."""
        anchors = sorted({bisect_left(self.times, time) for time in self.optimizer_steps} - {len(self.times)})
        gaps = list(map(sub, anchors[1:], anchors))
        # In a script, the waits of the training must not hide behind a longer loop that comes after it.
        counts_anyway = self.recording.kind == "script" and len(anchors) >= ENOUGH_TURNS
        is_small = not gaps or sum(gaps) / len(gaps) * len(anchors) < LEAST_SHARE * len(self.times)
        if is_small and not counts_anyway:
            return []  # the training is only a small part of the program
        usual = median_low(gaps)
        n_alike = sum(abs(gap - usual) <= usual / 20 for gap in gaps)  # random augmentation changes a few
        if n_alike > 3 / 4 * len(gaps) and len({self.kinds[i].line for i in anchors}) == 1:
            return anchors
        for n in range(1, _MOST_OPTIMIZERS + 1):
            if 2 * sum(map(eq, gaps, gaps[n:])) > len(gaps) - n > 0:
                return anchors[::n]
        return anchors

    def _loop_around(
        self, launches: dict[int, Kind], anchors: list[int]
    ) -> tuple[dict[int, Kind], list[int]]:
        """For turns of two or three kernels. Only a copy or a wait can show that they are an inner loop."""
        waits = (call for call in self.calls if call.awaited and call.kind != "queue full")
        others = {call.begin: Kind(call.name, "small", call.source, 0) for call in waits}
        others |= self._launches("upload", "download", "copy")
        more = self._without_occasional(dict(sorted((others | launches).items())))
        outer = period.find_anchors(list(more.values()))
        return (more, outer) if ENOUGH_TURNS <= len(outer) <= len(anchors) / 2 else (launches, anchors)

    def _without_occasional(self, launches: dict[int, Kind]) -> dict[int, Kind]:
        """A line under `if step % 10 == 0` would make ten turns look like one."""
        counts = Counter(kind.line for kind in launches.values())
        minor = [line for line, n in counts.items() if n < len(launches) / 2]
        rare = {line for line in minor if _is_under_if(self.recording, line)}
        return {time: kind for time, kind in launches.items() if kind.line not in rare}

    def _begins(self, gaps: list[Turn]) -> list[int]:
        """Each gap ends with a turn's first kernel. The turn begins earlier, with the copies of its input."""
        table, tracks = self.recording.table, self.recording.tracks
        ops = (pair for track in tracks for pair in zip(track.enqueued, track.ops, strict=True))
        uploads = sorted(time for time, index in ops if table[index].kind == "upload")
        counts = [_count(uploads, gap.begin, gap.end) for gap in gaps]
        n_inputs, begins = median_low(counts[1:]), []  # before the first turn there are also the model's
        for gap, n in zip(gaps, counts, strict=True):
            time = uploads[bisect_left(uploads, gap.end) - min(n, n_inputs)] if n and n_inputs else gap.end
            calls = [call.begin for call in self._around(time) if call.begin >= gap.begin]
            begins.append(min([time, *calls]))
        return begins

    def _around(self, launch: int) -> list[Span]:
        """Its call, and torch's operators around that, which should not be cut in two."""
        threads = self.recording.threads
        spans = (span for thread in threads for span in during(thread.launches, launch, launch + 1))
        return [each for span in spans for each in span.stack if each.kind in ("operator", "launch")]

    # With no loop

    def only_turn(self) -> Turn:
        """A range around most of the work. Or else all of the work, once the model is on the device."""
        ranges = (each for level in self._levels() for each in level)
        if marked := next((each for each in ranges if 2 * self._n_launches(each) > len(self.times)), None):
            return marked
        rest = (call.begin for call in self.calls if not call.library.startswith(_MOVES_A_MODEL))
        moves_a_model = self.calls and self.calls[0].library.startswith(_MOVES_A_MODEL)
        return Turn(next(rest, self.first_use) if moves_a_model else self.first_use, NEVER)


def _count(times: list[int], begin: int, end: int) -> int:
    return bisect_left(times, end) - bisect_left(times, begin)


def _is_under_if(recording: Recording, place: str) -> bool:
    """Whether a condition stands between a script's line and the loop around it."""
    name, _, number = place.rpartition(":")
    if not number.isdecimal():
        return False
    lines, indent, is_under_if = recording.lines_of(name), NEVER, False
    for n in sorted((n for n in lines if n <= int(number)), reverse=True):
        line = lines[n].expandtabs()
        if (block := _BLOCK.match(line)) and len(block[1]) < indent:
            if block[2] in ("for", "while", "def"):
                return is_under_if and block[2] != "def"
            # The condition itself runs in every turn, unless its body is on the same line.
            is_under_if |= block[2] in ("if", "elif", "else") and (n < int(number) or not line.endswith(":"))
        if block or n == int(number):
            indent = min(indent, len(line) - len(line.lstrip()))
    return False
