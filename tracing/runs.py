"""A run is the part of one answer that was made with one set of switches. It is what gets compared."""

from dataclasses import dataclass
from itertools import pairwise

from streamscope.tracing.breakdown import Breakdown, breakdown
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Token
from streamscope.tracing.steps import Step, step


@dataclass(frozen=True)
class Run:
    recording: Recording
    numbers: range  # of its steps

    def __getitem__(self, i: int) -> Step:
        return step(self.recording, self.numbers[min(i, len(self.numbers) - 1)])

    @property
    def after_prompt(self) -> "Run":
        """Without the prompt's step, unless that is all there is."""
        is_cut = self[0].n_prompt_tokens and len(self.numbers) > 1
        return Run(self.recording, self.numbers[1:]) if is_cut else self

    @property
    def duration(self) -> int:
        return self[-1].end - self[0].begin

    @property
    def tokens(self) -> list[Token]:
        return self.recording.tokens.between(self[0].begin, self[-1].end)

    def around(self, number: int, n_steps: int) -> "Run":
        """At most so many steps, with this one near their middle."""
        first = max(0, min(number - self.numbers.start - n_steps // 2, len(self.numbers) - n_steps))
        return Run(self.recording, self.numbers[first : first + n_steps])

    def breakdown(self) -> Breakdown:
        total = Breakdown()
        for number in self.numbers:
            total += breakdown(step(self.recording, number))
        return total


def runs(recording: Recording) -> list[Run]:
    times = [each.time for each in recording.questions] + [each.time for each in recording.switches]
    edges = sorted({0, len(recording.steps), *(recording.steps.count_at(time - 1) for time in times)})
    return [
        Run(recording, range(recording.first_step + a, recording.first_step + b)) for a, b in pairwise(edges)
    ]


def run_of(of: Step) -> Run:
    return next(run for run in runs(of.recording) if of.number in run.numbers)
