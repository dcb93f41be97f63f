"""For each byte of an allocation, the last operation that used it. One table is for one line on one stream.

A stream runs in order, so what comes after the last use comes after all the others too.
"""

from typing import NamedTuple

import numpy as np

from streamscope.emulator.regions import Numbers, Region, Runs

_MOST_RECENT = 256
_MOST_NUMBERS = 1 << 20  # beside those of the newest use, which is always kept
_MOST_TO_SORT = 4096  # only to make room. Sorting more would take far longer than the operation did


class Use(NamedTuple):
    number: int  # of the operation in its stream, from 1
    time: int


class _Map(NamedTuple):
    """The use of the bytes from each edge to the next. It is 0 for none, as after the last edge."""

    edges: Numbers
    uses: Numbers

    def at(self, places: Numbers) -> Numbers:
        return self.uses[np.searchsorted(self.edges, places, "right") - 1]

    def last_in(self, runs: Runs) -> Use:
        first = np.maximum(np.searchsorted(self.edges, runs[0], "right") - 1, 0)
        counts = np.searchsorted(self.edges, runs[1]) - first
        covered = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        return Use(*self.uses[covered].max(axis=0, initial=0).tolist())


def _map_of(runs: Runs, use: Use) -> _Map:
    starts, ends = map(np.sort, runs)
    edges = np.sort(np.concatenate(runs))
    is_used = np.searchsorted(starts, edges, "right") > np.searchsorted(ends, edges, "right")
    return _without_repeats(edges, np.outer(is_used, use))


def _merged(older: _Map, newer: _Map) -> _Map:
    edges = np.sort(np.concatenate([older.edges, newer.edges]))
    return _without_repeats(edges, np.maximum(older.at(edges), newer.at(edges)))


def _without_repeats(edges: Numbers, uses: Numbers) -> _Map:
    changes = np.diff(uses[:, 0], prepend=0) != 0
    return _Map(edges[changes], uses[changes])


class LastUses:
    """Most uses are never looked at, so they are only listed. The rest go into sorted maps, each under half
    the size of the one before, so that neither adding nor looking takes time in proportion to all uses."""

    __slots__ = ("_maps", "_n_kept", "_recent", "bounds", "forgotten")

    def __init__(self, bounds: tuple[int, int]) -> None:
        self.bounds = bounds
        self.forgotten = 0  # the number of the last use that may be missing
        self._recent: dict[Region, Use] = {}
        self._maps: list[_Map] = []
        self._n_kept = 0

    def add(self, region: Region, use: Use, n_finished: int) -> None:
        """The host has waited for `n_finished` operations, so only another thread could race with those."""
        if self._recent.pop(region, None) is None:
            if len(self._recent) >= _MOST_RECENT or self._n_kept > _MOST_NUMBERS:
                self._make_room(n_finished)
            self._n_kept += region.n_kept
            self.bounds = min(self.bounds[0], region.bounds[0]), max(self.bounds[1], region.bounds[1])
        self._recent[region] = use

    def could_overlap(self, region: Region) -> bool:
        return max(self.bounds[0], region.bounds[0]) < min(self.bounds[1], region.bounds[1])

    def last_in(self, runs: Runs) -> Use:
        self._map_recent()
        return max((each.last_in(runs) for each in self._maps), default=Use(0, 0))

    def _make_room(self, n_finished: int) -> None:
        for region, use in list(self._recent.items()):
            if use.number <= n_finished or region.n_kept > _MOST_TO_SORT:
                self.forgotten = max(self.forgotten, self._recent.pop(region).number)
        self._map_recent()

    def _map_recent(self) -> None:
        maps = self._maps
        for region, use in self._recent.items():
            if not len((new := _map_of(region.runs(), use)).edges):
                continue
            while maps and len(maps[-1].edges) <= 2 * len(new.edges):
                if len((older := maps.pop()).edges) > _MOST_NUMBERS:
                    self.forgotten = max(self.forgotten, int(older.uses[:, 0].max()))
                else:
                    new = _merged(older, new)
            maps.append(new)
        self._recent, self._n_kept = {}, 0
