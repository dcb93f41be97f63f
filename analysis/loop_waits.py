"""The waits of a script's steady steps. Only their order counts, so every machine gives the same answer."""

from collections import Counter, defaultdict

from streamscope.analysis.steps import Step, all_steps
from streamscope.analysis.waits import Wait, WaitPlace
from streamscope.tracing.recording import Recording


def turns_of(recording: Recording) -> list[Step]:
    """A script with no loop has one."""
    return [step for step in all_steps(recording) if not step.is_partial]


def loop_waits(recording: Recording) -> dict[WaitPlace, list[int]]:
    """For each place that belongs to the loop, how often it waits in each turn but the first."""
    turns, counts, examples = turns_of(recording), defaultdict[WaitPlace, Counter[int]](Counter), {}
    for i, turn in enumerate(turns):
        for wait in (Wait(recording, span) for span in turn.waits):
            if wait.is_the_loops_own:
                counts[wait.place][i] += 1
                examples[wait.place] = wait
    n, found = len(turns), {}
    busiest = max(recording.threads, key=lambda thread: len(thread.launches))
    for place, by_turn in counts.items():
        # A wait that comes only once, or that stops in the first half, is not one that the loop goes on with.
        if max(by_turn) >= n // 2 and (len(by_turn) > 1 or n <= 2):
            found[place] = [by_turn[i] for i in range(min(1, n - 1), n)]
            if recording.threads[examples[place].span.thread] is not busiest:  # luck decides in which turn
                found[place] = [max(1, round(by_turn.total() / n))] * len(found[place])
    return found


def max_waits(recording: Recording) -> int:
    """The most in any one steady step. So a wait in every tenth step counts as one, and not as a tenth."""
    counted = [
        each for place, each in loop_waits(recording).items() if place.where not in recording.ok_places
    ]
    return max(map(sum, zip(*counted, strict=True)), default=0)
