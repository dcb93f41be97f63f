"""Finds a loop in a sequence of launches, by what comes again at even distances.

Loops nest: prompts hold tokens, and a token holds layers. A launch that occurs once in each turn of a loop is
an anchor of that loop. So we find all anchors, and then choose the loop that a reader would call the steps.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter, eq, sub
from statistics import median_low
from typing import NamedTuple

from streamscope.tracing.records import KernelFamily

ENOUGH_TURNS = 3  # a loop with fewer is often only a warm-up and a run, with the real loop inside
LEAST_SHARE = 1 / 4  # of all kernels, that a loop must hold
_TOLERANCE = 1 / 4  # turns differ a little, as when a longer cache needs one more kernel
_SHORT_TURN = 8  # launches. Such turns must be of one length, or any common kernel would pass for a loop
# In a profile no single name need be unique in a turn, but a few names in a row usually are.
_LAUNCHES_IN_AN_ANCHOR = (1, 2, 4, 8)
_TURNS_COMPARED, _NEARBY = 12, 16
_MOST_ATTENTIONS_IN_A_LAYER = 4  # one can be two kernels, and two kinds of layer can alternate
FEWEST_LAUNCHES_IN_A_BATCH = 4
_CHOOSES_A_TOKEN = re.compile(r"arg_?max|multinomial|(?<![a-z])sampl(e|ing)", re.IGNORECASE)


class Kind(NamedTuple):
    """Launches that have the same are the same part of the program."""

    name: str
    family: KernelFamily
    line: str
    n_kernels: int = 1  # more for a graph


class _Loop(NamedTuple):
    anchors: list[int]  # indices of launches
    period: int
    n_kernels: int  # in its turns of about that length
    chooses_tokens: bool


def find_anchors(launches: Sequence[Kind]) -> list[int]:
    """The index of one launch in each turn. None are found if the program has no loop."""
    if not (loops := _nested_loops(launches)):
        return []
    if tokens := [loop for loop in loops if loop.chooses_tokens]:
        return max(tokens, key=attrgetter("n_kernels")).anchors
    layer = max((loop.period for loop in loops if are_layers(launches, loop.anchors)), default=0)
    loops = [loop for loop in loops if loop.period > (1 + _TOLERANCE) * layer]
    loops = [loop for loop in loops if len(loop.anchors) >= ENOUGH_TURNS] or loops
    loops = [outer for outer in loops if not any(_only_groups(outer, inner, launches) for inner in loops)]
    longest = max((loop.period for loop in loops), default=0)
    outermost = [loop for loop in loops if loop.period >= (1 - _TOLERANCE) * longest]
    return max(outermost, key=attrgetter("n_kernels")).anchors if outermost else []


def turns_around(launches: Sequence[Kind], anchors: list[int], *, has_ended: bool, trains: bool) -> list[int]:
    """The first launch of each turn, and then the first after the loop. An anchor is anywhere in its turn.

    The first turn is often special, so it is the last that shows where a turn ends, once the run has ended.
    """
    period = median_low(map(sub, anchors[1:], anchors))
    usual = max(earlier for earlier, later in pairwise(anchors) if later - earlier == period)
    end = max(anchors[-1] + 1, _end_of_repeats(launches, anchors[-1], usual))
    n_before = (anchors[-1] - end if has_ended else _n_before_anchor(launches, anchors)) % period
    if trains and n_before < (in_first := _n_before_anchor(launches, anchors)) < period:
        # An evaluation begins as a step does, so after the last step the same launches went on for a while.
        n_before, end = in_first, anchors[-1] - in_first + period
    firsts = [max(earlier + 1, anchor - n_before) for earlier, anchor in pairwise([-1, *anchors])]
    head, tail = (
        launches[usual + period - n_before : usual + period],
        launches[usual : usual + period - n_before],
    )
    for i, (earlier, anchor) in enumerate(pairwise(anchors), 1):
        # If a turn begins in another way, as the last of a loop that prefetches does, go by the turn before.
        first = earlier + len(tail)
        if first <= anchor and launches[firsts[i] : anchor] != head and launches[earlier:first] == tail:
            firsts[i] = first
    # An anchor of several launches can span two turns, and then the last turn has none.
    return [*firsts, *range(anchors[-1] - n_before + period, end, period), end]


# Finding the loops


def _nested_loops(launches: Sequence[Kind]) -> list[_Loop]:
    """The loop that holds the most work, and those in it and around it. Others are set-up, or a warm-up."""
    n_kernels_before, counts = [0, *accumulate(each.n_kernels for each in launches)], Counter(launches)
    found = [_as_loop(places, launches, n_kernels_before, counts) for places in _repeats(launches)]
    # One loop has hundreds of anchors, so keep the best for each length of turn.
    best = {
        (loop.period, loop.chooses_tokens): loop
        for loop in sorted(filter(None, found), key=attrgetter("n_kernels"))
        if loop.n_kernels >= LEAST_SHARE * n_kernels_before[-1] and _goes_on_alike(loop, launches)
    }
    if not (loops := [loop for loop in best.values() if _has_like_turns(loop, launches)]):
        return []

    def importance(loop: _Loop) -> tuple[bool, int]:
        turn = launches[loop.anchors[-2] : loop.anchors[-1]]  # a loop that fills the weights has no product
        return any(each.family != "small" or each.n_kernels > 1 for each in turn), loop.n_kernels

    main = max(loops, key=importance)
    first, last = main.anchors[0], main.anchors[-1]
    around = (loop for loop in loops if loop.anchors[0] <= last and first <= loop.anchors[-1])
    return [loop for loop in around if loop.n_kernels >= main.n_kernels / 2]


def _repeats(launches: Sequence[Kind]) -> Iterator[list[int]]:
    """For each short row of launches, all the places at which it begins."""
    numbers: dict[Kind, int] = {}
    sequence = [numbers.setdefault(each, len(numbers)) for each in launches]
    for length in _LAUNCHES_IN_AN_ANCHOR:
        places = defaultdict(list)
        for i, row in enumerate(zip(*(sequence[n:] for n in range(length)), strict=False)):
            places[row].append(i)
        yield from (each for each in places.values() if len(each) > 1)


def _as_loop(
    places: list[int], launches: Sequence[Kind], n_kernels_before: list[int], counts: Counter[Kind]
) -> _Loop | None:
    """From the first turn of the usual length to the last. The set-up may use the same kernel."""
    gaps = list(map(sub, places[1:], places))
    period = median_low(gaps)
    leeway = _TOLERANCE * max(0, period - _SHORT_TURN)
    usual = [i for i, gap in enumerate(gaps) if abs(gap - period) <= leeway]
    if len(usual) <= len(gaps) / 2:
        return None
    inside = pairwise(places[usual[0] : usual[-1] + 2])
    anchors = [places[usual[0]], *(later for earlier, later in inside if later - earlier > period / 2)]
    sizes = [n_kernels_before[places[i + 1]] - n_kernels_before[places[i]] for i in usual]
    kind = launches[places[0]]
    chooses_tokens = len(anchors) > counts[kind] / 2 and bool(_CHOOSES_A_TOKEN.search(kind.name))
    return _Loop(anchors, period, sum(sizes) + sizes[-1], chooses_tokens)


def _goes_on_alike(loop: _Loop, launches: Sequence[Kind]) -> bool:
    """A quick test, before the slow one below: two anchors have the same launches after them, or before."""
    a, b = loop.anchors[-2:]
    after = map(eq, launches[a : a + _NEARBY], launches[b : b + _NEARBY])
    before = map(eq, launches[max(0, a - _NEARBY) : a][::-1], launches[max(0, b - _NEARBY) : b][::-1])
    return loop.period <= 2 * _NEARBY or max(sum(after), sum(before)) > _NEARBY * 3 / 4 or loop.chooses_tokens


def _has_like_turns(loop: _Loop, launches: Sequence[Kind]) -> bool:
    """One launch can come again by chance. In a loop, what lies between two anchors comes again too."""
    turns, n_alike = list(pairwise(loop.anchors[-_TURNS_COMPARED:])), 0
    for begin, end in turns:
        around = [*launches[max(0, 2 * begin - end) : begin], *launches[end : 2 * end - begin]]
        n_alike += (Counter(launches[begin:end]) - Counter(around)).total() <= _TOLERANCE / 2 * (end - begin)
    return n_alike > len(turns) / 2


# Telling them apart


def are_layers(launches: Sequence[Kind], anchors: list[int]) -> bool:
    """A layer has an attention and several products, and after the last one comes the model's head."""
    families = Counter(each.family for each in launches[anchors[0] : anchors[1]])
    if not 0 < families["attention"] <= _MOST_ATTENTIONS_IN_A_LAYER or families["product"] < 3:
        return False
    end = anchors[-1] - _n_before_anchor(launches, anchors) + anchors[1] - anchors[0]
    return any(each.family == "product" for each in launches[end : end + _NEARBY])


def _only_groups(outer: _Loop, inner: _Loop, launches: Sequence[Kind]) -> bool:
    """Whether the outer loop adds only a few small kernels to the inner one, as an epoch or a log does."""
    if not FEWEST_LAUNCHES_IN_A_BATCH <= inner.period <= outer.period / 2:
        return False
    begin = next(a for a, b in pairwise(inner.anchors) if b - a == inner.period)
    turn = launches[begin : begin + inner.period]
    if 0 < sum(each.family == "attention" for each in turn) <= _MOST_ATTENTIONS_IN_A_LAYER:
        return False
    inner_turns = [*turn] * (outer.period // inner.period)
    added = Counter(launches[outer.anchors[-2] : outer.anchors[-1]]) - Counter(inner_turns)
    return added.total() <= outer.period / 8 and all(each.family == "small" for each in added)


def _n_before_anchor(launches: Sequence[Kind], anchors: list[int]) -> int:
    """In a turn, as far as the first one shows it."""
    backwards, gap = launches[: anchors[1]][::-1], anchors[1] - anchors[0]
    return (_end_of_repeats(backwards, gap, 0) - gap) % gap


def _end_of_repeats(launches: Sequence[Kind], later: int, earlier: int) -> int:
    """The first launch from `later` on that is not what followed `earlier`."""
    while later < len(launches) and launches[later] == launches[earlier]:
        later, earlier = later + 1, earlier + 1
    return later
