"""The waits in the order of what a step would gain without them."""

from collections.abc import Iterable
from typing import NamedTuple

from streamscope.analysis.gains import gains
from streamscope.analysis.waits import Wait
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording


class Ranking(NamedTuple):
    ranks: dict[Span, int]
    gain_of: dict[Span, int]  # of removing all the waits of its place
    # For each setting of the switches, after one for a run that has none:
    gain_of_all: list[int]
    why_none: list[str]


def by_gain(recording: Recording, spans: Iterable[Span]) -> Ranking:
    """Waits with the same gain keep their order. Those with none, such as a prompt's, come last."""
    times = [-1, *(each.time for each in recording.switches)]
    settings, gain_of = [gains(recording, time) for time in times], {}
    for span in (spans := list(spans)):
        of_waits = settings[recording.switches.count_at(span.begin)].of_waits
        is_prompt = (step := recording.steps.latest(span.begin)) and step.n_prompt_tokens
        if of_waits and not is_prompt and (place := Wait(recording, span).place) in of_waits:
            gain_of[span] = of_waits[place]
    spans.sort(key=lambda span: -gain_of.get(span, -1))
    ranks, of_all = {span: i for i, span in enumerate(spans)}, [each.of_all_waits or 0 for each in settings]
    return Ranking(ranks, gain_of, of_all, [each.why_none for each in settings])
