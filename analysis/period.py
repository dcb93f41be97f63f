"""Finds a loop in a sequence of launches, by what comes again at even distances.

Loops nest: prompts hold tokens, and a token holds layers. A launch that occurs once in each turn of a loop is
an anchor of that loop. So we find all anchors, and then choose the loop that a reader would call the steps.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter, sub
from statistics import median_low
from typing import NamedTuple

from streamscope.tracing.records import KernelFamily

ENOUGH_TURNS = 3  # a loop with fewer is often only a warm-up and a run, with the real loop inside
LEAST_SHARE = 1 / 4  # of all launches, that a loop must hold
_TOLERANCE = 1 / 4  # turns differ a little, as when a longer cache needs one more kernel
# In a profile no single name need be unique in a turn, but a few names in a row usually are.
_LAUNCHES_IN_AN_ANCHOR = (1, 2, 4, 8)
_ATTENTIONS_IN_A_LAYER, _LAUNCHES_IN_A_HEAD = 4, 16  # at most. Two kinds of layer can alternate
_SHORT_TURN = 8  # launches. Such turns must be of one length, or any common kernel would pass for a loop
_TURNS_COMPARED = 12
_CHOOSES_A_TOKEN = re.compile(r"arg_?max|multinomial|(?<![a-z])sampl(e|ing)", re.IGNORECASE)


class Kind(NamedTuple):
    """Launches that have the same are the same part of the program."""

    name: str
    family: KernelFamily
    line: str


class _Loop(NamedTuple):
    anchors: list[int]  # indices of launches
    period: int
    n_launches: int  # in its turns of about that length


def find_anchors(launches: Sequence[Kind]) -> list[int]:
    """The index of one launch in each turn. None are found if the program has no loop."""
    loops = [loop for places in _repeats(launches) if (loop := _as_loop(places))]
    least = max([LEAST_SHARE * len(launches), *(loop.n_launches / 3 for loop in loops)])
    # The anchors of one loop are hundreds. Each length of turn needs only its best, and those that choose.
    best = {
        (loop.period, _chooses_tokens(loop, launches)): loop
        for loop in sorted(loops, key=attrgetter("n_launches"))
        if loop.n_launches >= least
    }
    best = {key: loop for key, loop in best.items() if _has_like_turns(loop, launches)}
    if tokens := [loop for (_, chooses), loop in best.items() if chooses]:
        return max(tokens, key=attrgetter("n_launches")).anchors
    layer = max((loop.period for loop in best.values() if _is_of_layers(loop, launches)), default=0)
    loops = [loop for loop in best.values() if loop.period > (1 + _TOLERANCE) * layer]
    loops = [loop for loop in loops if len(loop.anchors) >= ENOUGH_TURNS] or loops
    longest = max((loop.period for loop in loops), default=0)
    outermost = [loop for loop in loops if loop.period >= (1 - _TOLERANCE) * longest]
    return max(outermost, key=attrgetter("n_launches")).anchors if outermost else []


def _repeats(launches: Sequence[Kind]) -> Iterator[list[int]]:
    """For each short row of launches, all the places at which it begins."""
    numbers: dict[Kind, int] = {}
    sequence = [numbers.setdefault(each, len(numbers)) for each in launches]
    for length in _LAUNCHES_IN_AN_ANCHOR:
        places = defaultdict(list)
        for i, row in enumerate(zip(*(sequence[n:] for n in range(length)), strict=False)):
            places[row].append(i)
        yield from (each for each in places.values() if len(each) > 1)


def _as_loop(places: list[int]) -> _Loop | None:
    """From the first turn of the usual length to the last. The set-up may use the same kernel."""
    gaps = list(map(sub, places[1:], places))
    period = median_low(gaps)
    leeway = _TOLERANCE * max(0, period - _SHORT_TURN)
    usual = [i for i, gap in enumerate(gaps) if abs(gap - period) <= leeway]
    if len(usual) <= len(gaps) / 2:
        return None
    inside = pairwise(places[usual[0] : usual[-1] + 2])
    anchors = [places[usual[0]], *(later for earlier, later in inside if later - earlier > period / 2)]
    return _Loop(anchors, period, period + sum(gaps[i] for i in usual))


def _chooses_tokens(loop: _Loop, launches: Sequence[Kind]) -> bool:
    first = launches[loop.anchors[0]]
    return bool(_CHOOSES_A_TOKEN.search(first.name)) and len(loop.anchors) > launches.count(first) / 2


def _has_like_turns(loop: _Loop, launches: Sequence[Kind]) -> bool:
    """One launch can come again by chance. In a loop, what lies between two anchors comes again too."""
    turns, n_alike = list(pairwise(loop.anchors))[-_TURNS_COMPARED:], 0
    for begin, end in turns:
        around = [*launches[max(0, 2 * begin - end) : begin], *launches[end : 2 * end - begin]]
        n_alike += (Counter(launches[begin:end]) - Counter(around)).total() <= _TOLERANCE / 2 * (end - begin)
    return n_alike > len(turns) / 2


def _is_of_layers(loop: _Loop, launches: Sequence[Kind]) -> bool:
    """A layer has an attention and several products, and after the last one comes the model's head."""
    families = Counter(each.family for each in launches[loop.anchors[0] : loop.anchors[1]])
    if not 0 < families["attention"] <= _ATTENTIONS_IN_A_LAYER or families["product"] < 3:
        return False
    end = loop.anchors[-1] - _n_before_anchor(launches, loop.anchors) + loop.period
    return any(each.family == "product" for each in launches[end : end + _LAUNCHES_IN_A_HEAD])


def _n_before_anchor(launches: Sequence[Kind], anchors: list[int]) -> int:
    """In a turn, as far as the first one shows it."""
    backwards, gap = launches[: anchors[1]][::-1], anchors[1] - anchors[0]
    return (_end_of_repeats(backwards, gap, 0) - gap) % gap


def _end_of_repeats(launches: Sequence[Kind], later: int, earlier: int) -> int:
    """The first launch from `later` on that is not what followed `earlier`."""
    while later < len(launches) and launches[later] == launches[earlier]:
        later, earlier = later + 1, earlier + 1
    return later


def turns_around(launches: Sequence[Kind], anchors: list[int], *, has_ended: bool) -> list[int]:
    """The first launch of each turn, and then the first after the loop. An anchor is anywhere in its turn.

    The first turn is often special, so it is the last that shows where a turn ends, once the run has ended.
    """
    period = median_low(map(sub, anchors[1:], anchors))
    usual = max(earlier for earlier, later in pairwise(anchors) if later - earlier == period)
    end = max(anchors[-1] + 1, _end_of_repeats(launches, anchors[-1], usual))
    n_before = (anchors[-1] - end) % period if has_ended else _n_before_anchor(launches, anchors) % period
    firsts = [max(earlier + 1, anchor - n_before) for earlier, anchor in pairwise([-1, *anchors])]
    # An anchor of several launches can span two turns, and then the last turn has none.
    return [*firsts, *range(anchors[-1] - n_before + period, end, period), end]
