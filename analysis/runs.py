"""A run is the part of one answer that was made with one set of switches. It is what gets compared.

In someone's own program, it is the loop, and the set-up on either side of it is a run too.
In a server, it is a stretch of steps that have requests.
"""

from dataclasses import dataclass
from itertools import groupby, pairwise

from streamscope.analysis.breakdown import Breakdown, breakdown
from streamscope.analysis.steps import Step, step, step_number_at, step_numbers
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Token
from streamscope.tracing.track import NEVER


@dataclass(frozen=True)
class Run:
    """Consecutive steps with one prompt and one set of switches."""

    recording: Recording
    numbers: range  # of its steps

    def __getitem__(self, i: int) -> Step:
        return step(self.recording, self.numbers[min(i, len(self.numbers) - 1)])

    @property
    def after_prompt(self) -> "Run":
        """Without the steps during which the device was on the prompt, unless that is all there is."""
        prompt = self[0]
        if not prompt.n_prompt_tokens or self.recording.is_server:
            return self
        done = prompt.copy.end if prompt.copy and prompt.copy.end != NEVER else prompt.begin
        first = max(step_number_at(self.recording, done), prompt.number) + 1
        return Run(self.recording, range(first, self.numbers.stop)) if first in self.numbers else self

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

    def peers_of(self, chosen: Step, n_steps: int) -> "Run":
        """The steps that can be averaged with this one: those near it, timed alike. A prompt has none."""
        if chosen.n_prompt_tokens:
            return self.around(chosen.number, 1)
        near = self.after_prompt.around(chosen.number, n_steps)
        for _, group in groupby(near.numbers, lambda n: step(self.recording, n).is_timed_by_kernel):
            if chosen.number in (alike := list(group)):
                return Run(self.recording, range(alike[0], alike[-1] + 1))
        return near

    def breakdown(self) -> Breakdown:
        total = Breakdown()
        for number in self.numbers:
            total += breakdown(step(self.recording, number))
        return total


def runs(recording: Recording) -> list[Run]:
    times = [each.time for each in recording.questions] + [each.time for each in recording.switches]
    numbers, edges = step_numbers(recording), {recording.steps.count_at(time - 1) for time in times}
    edges.update(i + n for i, each in enumerate(recording.steps) if each.is_partial for n in (0, 1))
    return [
        Run(recording, numbers[first:last]) for first, last in pairwise(sorted({0, len(numbers), *edges}))
    ]


def run_of(member: Step) -> Run:
    return next(run for run in runs(member.recording) if member.number in run.numbers)
