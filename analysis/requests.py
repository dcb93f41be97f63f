"""A server's figures as its clients feel them."""

from itertools import pairwise
from statistics import median
from typing import NamedTuple

from streamscope.analysis.steps import step, step_number_at
from streamscope.tracing.recording import Recording
from streamscope.tracing.requests import RequestLog


class ServingFigures(NamedTuple):
    requests: int
    answer_tokens: int
    tok_s: float  # of answers, while there were requests
    first_token_ns: int | None  # from a request's arrival. It is the median, as is `between_tokens_ns`
    longest_first_token_ns: int | None
    between_tokens_ns: int | None
    longest_between_tokens_ns: int | None
    mean_batch: float  # requests in a step
    cached_tokens: int
    preemptions: int


def serving_figures(recording: Recording, begin: int, end: int) -> ServingFigures:
    """Of what happened between these times. A request that got its first token earlier still counts."""
    logs = recording.requests.between(begin, end)
    firsts = [each.tokens[0].time - each.arrived.since for each in logs if each.tokens.count_at(end)]
    gaps = [gap for each in logs for gap in _gaps(each, begin, end)]
    steps = (
        step(recording, n)
        for n in range(step_number_at(recording, begin), step_number_at(recording, end) + 1)
    )
    working = sum(min(end, each.end) - max(begin, each.begin) for each in steps if not each.is_partial)
    n_tokens, passes = len(recording.tokens.between(begin, end + 1)), recording.passes.between(begin, end + 1)
    return ServingFigures(
        len(logs),
        n_tokens,
        n_tokens * 1e9 / max(1, working),
        *_median_and_longest(firsts),
        *_median_and_longest(gaps),
        sum(len(each.sequences) for each in passes) / max(1, len(passes)),
        sum(each.n_cached for each in logs),
        sum(each.state == "preempted" for each in recording.moves.between(begin, end + 1)),
    )


def _gaps(log: RequestLog, begin: int, end: int) -> list[int]:
    tokens = log.tokens[max(0, log.tokens.count_at(begin - 1) - 1) : log.tokens.count_at(end)]
    return [later.time - earlier.time for earlier, later in pairwise(tokens)]


def _median_and_longest(times: list[int]) -> tuple[int | None, int | None]:
    return (round(median(times)), max(times)) if times else (None, None)
